"""Runs a full-size SDXL through the public command, and prints time and memory as Markdown.

It needs Linux, 20 GB of memory, 60 GB of disk and a quiet machine. The weights are random, so the
pictures say nothing. `first-run` starts from an empty cache; the other parts reuse its statistics.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
PARTS = ("first-run", "export", "warm", "recipe", "tensorrt-rtx", "calibration")


@dataclass(frozen=True)
class Bench:
    folder: Path

    def measure(self, title: str, *command: object) -> dict[str, Any]:
        """Run a command that ends in the path of its report, and print a row about it."""
        (path := self.folder / "report.json").unlink(missing_ok=True)
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, command), path], stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        if status:
            sys.exit(f"{title} failed")
        report: dict[str, Any] = json.loads(path.read_text())
        notes = [f"{stage} {ms / 1000:.0f} s" for stage, ms in report.get("setup_ms", {}).items()]
        for module in report.get("modules", []):
            if module["name"] in ("UNet", "Plain UNet", "VAE-Dec"):
                each = module["ms"] / module["calls"] / 1000
                notes.append(f"{module['name']} {module['precision']} {each:.2f} s a call")
        if unet := _named(report.get("artifacts", []), "component"):
            notes.append(f"UNet {unet['bytes'] / 1e9:.2f} GB")
        if kernels := unet.get("kernels") or report.get("unet_kernels"):
            notes.append(f"{kernels['total']} kernels, {kernels['eight_bit']} 8-bit")
        peak = usage.ru_maxrss * 1024 / 1e9
        print(f"| {title} | {seconds:.0f} | {peak:.1f} | {'; '.join(notes)} |", flush=True)
        return report

    def ours(self, title: str, *words: object) -> dict[str, Any]:
        places = ("--model", self.folder / "model", "--cache-dir", self.folder / "cache")
        return self.measure(title, HERE.parent / "cli.py", *words, *places, "--report")

    def draw(self, title: str, *words: object) -> None:
        settings = ("--int8", "--backend", "openvino", "--height", 512, "--width", 512)
        self.ours(title, "txt2img", "a red barn", *settings, *words, "--output-dir", self.folder)

    def forget(self, pattern: str) -> None:
        for folder in filter(Path.is_dir, (self.folder / "cache").glob(pattern)):
            shutil.rmtree(folder)


def _named(rows: list[dict[str, Any]], key: str) -> dict[str, Any]:
    return next((row for row in rows if row[key].lower() == "unet"), {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the checkpoint and a cache of its own")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    bench = Bench(args.folder)
    if not (args.folder / "model" / "model_index.json").exists():
        subprocess.run([sys.executable, HERE / "checkpoint.py", args.folder / "model"], check=True)
    print("| Run | Seconds | Peak GB | |\n|---|--:|--:|---|", flush=True)
    if "first-run" in args.parts:
        bench.forget("*")
        bench.draw("First run, INT8 level 2.5, 512 px", "--steps", 3)
    if "warm" in args.parts:
        for title, count in (("Build level 3", 1), ("Warm, 1 image", 1), ("Warm, 20 images", 20)):
            bench.draw(title, "--quant-level", 3, "--steps", 1, "--batch-count", count)
    if "recipe" in args.parts:
        places = (args.folder / "model", args.folder / "cache")
        bench.measure("Our recipe and a plain one, 512 px", HERE / "recipe_cost.py", *places)
    if "calibration" in args.parts:
        for size in (2, 20):
            effort = ("--calibration-size", size, "--calibration-steps", 1)
            bench.ours(f"Calibrate on {size} prompts, and export", "export", "--int8", *effort)
    for flags in (["--fp16"], ["--int8", "--quant-level", "3"], ["--fp8"]):
        words = (*flags, "--backend", "tensorrt-rtx", "--target", "sm89")
        if "export" in args.parts:
            bench.ours(f"export {' '.join(flags)}", "export", *words)
        if "tensorrt-rtx" in args.parts:
            bench.ours(f"build {' '.join(flags)}, sm89, 1024 px", "build", *words)
            bench.forget("engines/unet-*-tensorrt-rtx-*")


if __name__ == "__main__":
    main()
