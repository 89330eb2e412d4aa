"""Times bytefusion and its peers on a full-size SDXL, in turn, in one run for each part.

Each peer gets an environment of its own under FOLDER. It needs Linux, a C++ compiler, 90 GB of
disk and a quiet machine. Timing needs 24 GB of memory, and the peers' conversions 40 GB with swap.
"""

from __future__ import annotations

import argparse
import json
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from bytefusion import bench
from bytefusion.engines.openvino import import_openvino
from bytefusion.models.components import Shapes, components_of
from bytefusion.models.modules import skeleton
from bytefusion.models.opening import open_checkpoint
from bytefusion.workflows.bench.race import Contender
from bytefusion.workflows.bench.trial import Work

HERE = Path(__file__).parent
TORCH = f"torch=={torch.__version__.partition('+')[0]}"
# By the script that runs in each. optimum-onnx does not work with later diffusers.
ENVIRONMENTS = {
    "intel": [TORCH, "optimum-intel[openvino]==2.4.0", "nncf", "diffusers", "accelerate"],
    "ort": [
        TORCH,
        "optimum-onnx[onnxruntime]==0.1.0",
        "diffusers==0.35.2",
        "transformers<4.58",
        "huggingface-hub<1",
        "accelerate",
    ],
    "sdcpp": ["stable-diffusion-cpp-python==0.4.7"],
}
# The script, and the conversions that lead from the checkpoint to what it loads.
PEERS = {
    "optimum-intel BF16": ("intel", ["float"]),
    "optimum-intel NNCF INT8": ("intel", ["float", "int8"]),
    "optimum ONNX Runtime FP32": ("ort", ["float"]),
    "stable-diffusion.cpp q8_0": ("sdcpp", []),
}
INTEL, SLOW, FASTEST = list(PEERS)[:2], list(PEERS)[2:], ["optimum-intel NNCF INT8"]
SQUARE = {"height": 512, "width": 512}
# Our configurations, the peers, and the rest of bench's options.
PARTS = {
    "image": (["bf16", "int8:3", "int8:3+fast"], INTEL, {**SQUARE, "stock": "both"}),
    "slow": (["int8:3"], SLOW, {**SQUARE, "steps": 1, "stock": "none"}),
    "1024": (["int8:3"], FASTEST, {"height": 1024, "width": 1024, "steps": 1}),
    "wide": (["int8:3"], FASTEST, {"height": 768, "width": 1344, "steps": 1}),
    "turbo": (["int8:3"], FASTEST, {**SQUARE, "steps": 1, "guidance_scale": 0, "batch_count": 3}),
}


def python_for(folder: Path, script: str) -> Path:
    home = folder / "envs" / script
    if not (home / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        pip = [home / "bin" / "python", "-m", "pip"]
        subprocess.run([*pip, "install", *ENVIRONMENTS[script]], check=True)
        # No peer uses it here, and it does not import beside a CPU build of PyTorch.
        subprocess.run([*pip, "uninstall", "--yes", "torchvision"], check=True)
        (home / "installed").touch()
    return home / "bin" / "python"


def peer(folder: Path, name: str) -> Contender:
    script, forms = PEERS[name]
    command, model = [str(python_for(folder, script)), str(HERE / f"{script}.py")], folder / "model"
    for form in forms:
        source, model = model, folder / "peers" / f"{script}-{form}"
        if not model.exists():
            partial, path = model.with_suffix(".partial"), {"PYTHONPATH": str(HERE.parents[1])}
            subprocess.run([*command, form, source, partial], env=os.environ | path, check=True)
            partial.rename(model)
    return Contender(name, command, Work(str(model), "", {}, {}))


def int8_rate() -> float:
    """Operations a second, in the best of many large matrix products on OpenVINO."""
    ov, side = import_openvino(), 2048
    ops, random = ov.opset13, np.random.default_rng(0)
    x = ops.parameter([side, side], np.uint8)
    weight = ops.constant(random.integers(-127, 128, (side, side), np.int8))
    scaled = (ops.multiply(ops.convert(part, "f32"), np.float32(0.01)) for part in (x, weight))
    # OpenVINO looks for 8-bit kernels only in a model that quantizes something.
    bounds = map(np.float32, (0, 255, 0, 255))
    y = ops.fake_quantize(ops.matmul(*scaled, False, True), *bounds, 256)
    request = ov.Core().compile_model(ov.Model([y], [x]), "CPU").create_infer_request()
    seconds = []
    for _ in range(100):
        start = time.perf_counter()
        request.infer(share_outputs=True)
        seconds.append(time.perf_counter() - start)
    return 2 * side**3 / min(seconds)


def step_operations(model: Path, shapes: Shapes) -> int:
    """Of the stock UNet's matrix products and convolutions."""
    unet = components_of(open_checkpoint(model))["unet"]
    module = skeleton(unet)[0].to("meta")
    x = {name: torch.empty(unet.shape(name, shapes), device="meta") for name in unet.inputs}
    added = {"text_embeds": x["text_embeds"], "time_ids": x["text_embeds"][:, :6]}
    with FlopCounterMode(display=False) as counter:
        module(x["sample"], 1, x["encoder_hidden_states"], added_cond_kwargs=added)
    return counter.get_total_flops()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--peers", nargs="+", choices=PEERS, help="in place of each part's own")
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s", level=logging.INFO)
    folder, model = args.folder, args.folder / "model"
    if not (model / "model_index.json").exists():
        subprocess.run([sys.executable, HERE.parent / "checkpoint.py", model], check=True)
    rate, operations = int8_rate(), step_operations(model, Shapes(2, 64, 64))
    print(f"INT8 limit: {rate / 1e9:.0f} GOP/s. A step at 512 px is {operations / 1e9:.0f} GOP.")
    for part in args.parts:
        configs, names, options = PARTS[part]
        others = [peer(folder, name) for name in args.peers or names]
        places = {"backend": "openvino", "cache_dir": folder / "cache", "cold": False}
        speeds = bench(model, configs, others=others, rounds=args.rounds, **places, **options)
        print(f"\n{speeds}", *(f"{e.name}: {e.failure}" for e in speeds.entries if e.failure))
        (folder / f"{part}.json").write_text(json.dumps(speeds.as_json(), indent=1))
        (folder / f"{part}.svg").write_text(speeds.svg())


if __name__ == "__main__":
    main()
