"""Runs the GPU tests, then times every back end here at full size beside diffusers.

It needs no network. The model has SDXL's architecture and random weights, so the table says nothing
of image quality.
"""

from __future__ import annotations

import argparse
import json
import logging
import os
import subprocess
import sys
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import torch

from benchmarks import checkpoint
from bytefusion import BytefusionError, bench
from bytefusion.engines import registry
from bytefusion.precision import Precision
from bytefusion.reports.speed import Speeds
from bytefusion.settings import STOCK_MODES, BuildSettings

ROOT = Path(__file__).parents[1]
OUTPUT_DIRECTORY = ROOT / "output" / "gpu-check"
FORMATS = {Precision.FP16: "fp16", Precision.INT8: "int8:3", Precision.FP8: "fp8"}
# Time does not depend on the scales, so the least calibration will do.
CALIBRATION = {"calibration_size": 1, "calibration_steps": 2}


def configurations() -> list[str]:
    """Each native format of each back end that runs on this GPU, and its last with `--fast`."""
    configs = []
    for name in registry.registered():
        try:
            _, backend = registry.choose(BuildSettings(backend=name, device="cuda"), True, True)
        except BytefusionError as error:
            print(f"Left out. {error}")
            continue
        own = [f"{spec}@{name}" for kind, spec in FORMATS.items() if kind in backend.native()]
        configs += [*own, own[-1] + "+fast"]
    return configs


def markdown(speeds: Speeds, real_vae: bool) -> str:
    compiled = next((e for e in speeds.finished if e.name.endswith(", compiled")), None)
    lines = [
        f"{speeds.title}; PyTorch {torch.__version__}; "
        + ("SDXL's real VAE." if real_vae else "the VAE has random weights too."),
        "",
        "| | Image | Against compiled diffusers | UNet call | Decoder | GPU memory | Warm start |",
        "|---|--:|--:|--:|--:|--:|--:|",
    ]
    for entry in speeds.finished:
        cells = [
            entry.name,
            f"{entry.pipeline} ms",
            f"{compiled.pipeline.median / entry.pipeline.median:.2f}x" if compiled else "",
            f"{entry.modules['UNet'].median / entry.unet_calls:.1f} ms",
            f"{entry.modules['VAE-Dec'].median:.0f} ms",
            f"{entry.gpu_bytes / 1e9:.1f} GB",
            f"{entry.warm_start_s:.0f} s",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    lines += [f"\n{e.name} failed: {e.failure}" for e in speeds.entries if e.failure]
    return "\n".join(lines)


def run_gpu_tests() -> int:
    """Return pytest's exit status. It prints each test's result as that finishes."""
    # Only files with such tests, because others import packages that a GPU machine may lack.
    paths = sorted((ROOT / "tests").rglob("test_*.py"))
    files = [path for path in paths if "mark.gpu" in path.read_text()]
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "--verbose", "--numprocesses", "4"]
    return subprocess.run([*command, *files], cwd=ROOT).returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=OUTPUT_DIRECTORY)
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--config", action="append", help="as in bench; the default is all")
    parser.add_argument("--stock", choices=STOCK_MODES, default="both")
    parser.add_argument("--negative-prompt")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--height", type=int, default=1024)
    parser.add_argument("--width", type=int, default=1024)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This needs an NVIDIA GPU, its driver and a CUDA build of PyTorch.\n")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("bytefusion").setLevel(logging.INFO)

    failed = not arguments.no_tests and run_gpu_tests()
    model = arguments.folder / "model"
    if not (model / "model_index.json").exists():  # which is written last
        # In a process of its own, which leaves nothing on the GPU.
        subprocess.run([sys.executable, checkpoint.__file__, model, "--offline"], check=True)
    speeds = bench(
        model,
        arguments.config or configurations(),
        stock=arguments.stock,
        rounds=arguments.rounds,
        cold=False,
        device="cuda",
        cache_dir=arguments.folder / "cache",
        height=arguments.height,
        width=arguments.width,
        steps=30,
        guidance_scale=5,
        negative_prompt=arguments.negative_prompt,
        **CALIBRATION,
    )
    (arguments.folder / "report.json").write_text(json.dumps(speeds.as_json(), indent=1))
    print(f"\n{markdown(speeds, not (model / 'vae' / checkpoint.RANDOM_NOTE).exists())}")
    if failed:
        print("\nSome GPU tests failed; see above.")
    return int(failed or len(speeds.finished) < len(speeds.entries))


if __name__ == "__main__":
    sys.exit(main())
