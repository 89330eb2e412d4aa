"""Start-up time and peak memory of a single file against its folder. Prints Markdown.

Usage: single_file.py FOLDER SCRATCH, with the folder that checkpoint.py writes. At full size
SCRATCH needs 13 GB, which is freed at the end. Each figure is the median of processes that take
turns. For Linux.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parents[1]
WRITE = """
import sys, pathlib, single_files
folder, path = map(pathlib.Path, sys.argv[1:])
single_files.write(path, single_files.checkpoint(folder))
"""
OPEN = """
import sys
from bytefusion import Pipeline
from bytefusion.models.components import Shapes
model, cache, *configs = sys.argv[1:]
options = {"cache_dir": cache, "model_config": configs[0] if configs else None, "device": "cpu"}
"""
COLD = f"""{OPEN}
from bytefusion.pipelines.stages import Stages
from bytefusion.settings import BuildSettings
settings = BuildSettings(backend="onnxruntime", precision="fp16", **options)
Stages(model, settings, building=False, running=False).onnx("unet", Shapes())
"""
WARM = f"""{OPEN}
pipe = Pipeline.load(model, backend="torch", precision="bf16", **options)
pipe("a red heart", height=64, width=64, steps=1, guidance_scale=0)
"""

Figures = tuple[float, float, float]  # wall seconds, CPU seconds, peak GB


def run(script: str, *words: object) -> Figures:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "tests"]))}
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-c", script, *map(str, words)], env=environment)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"A process failed with status {status}.")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024e-9


def report(case: str, runs: dict[str, list[Figures]]) -> None:
    folder, file = ([*map(median, zip(*own, strict=True))] for own in runs.values())
    cells = [f"{a:.1f} / {b:.1f} = {a / b:.2f}" for a, b in zip(file, folder, strict=True)]
    print(f"| {case} | {' | '.join(cells)} |", flush=True)
    print(case, runs, file=sys.stderr)


def main(folder: Path, scratch: Path, rounds: int) -> None:
    file, cache = scratch / "model.safetensors", scratch / "cache"
    run(WRITE, folder, file)
    models = {"folder": (folder, cache), "file": (file, cache, folder)}
    print("| File / folder | Wall, s | CPU, s | Peak resident memory, GB |\n|---|--:|--:|--:|")
    for case, script in (("Cold", COLD), ("Warm", WARM)):
        runs: dict[str, list[Figures]] = {name: [] for name in models}
        for words in models.values() if script is WARM else ():
            run(script, *words)
        for _ in range(rounds):
            for name, words in models.items():
                runs[name].append(run(script, *words))
                if script is COLD:
                    shutil.rmtree(cache)
        report(case, runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    args.scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.scratch) as own:
        main(args.folder, Path(own), args.rounds)
