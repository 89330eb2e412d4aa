"""Times the torch backend's first image in a new process, and its first image at new sizes.

Run `make gpu-check` first: this uses its model and its cache.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import time
from pathlib import Path

SIZES = [(1024, 1024), (768, 1344), (832, 1216), (1152, 896)]


def generate_images(directory: Path, precision: str, start_time: float) -> None:
    from benchmarks.gpu_check import CALIBRATION
    from bytefusion import Pipeline

    options = CALIBRATION if precision in ("int8", "fp8") else {}
    pipe = Pipeline.load(
        directory / "model",
        backend="torch",
        device="cuda",
        precision=precision,
        cache_dir=directory / "cache",
        **options,
    )
    for height, width in SIZES:
        result = pipe("a red star", height=height, width=width, steps=30, guidance_scale=5)
        stages = ", ".join(f"{n} {ms / 1000:.1f} s" for n, ms in result.latency.setup_ms.items())
        print(f"{width}x{height}: {time.time() - start_time:.1f} s ({stages})", flush=True)
        start_time = time.time()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("output", "gpu-check"))
    parser.add_argument("--precision", default="fp8")
    parser.add_argument("--start-time", type=float, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.start_time:
        generate_images(arguments.folder, arguments.precision, arguments.start_time)
    else:  # in a subprocess, so that the interpreter's start and all imports are counted
        command = [sys.executable, "-m", "benchmarks.gpu_startup", *sys.argv[1:]]
        subprocess.run([*command, "--start-time", str(time.time())], check=True)


if __name__ == "__main__":
    main()
