"""How busy `batch` keeps its engines, and its memory by the number of rows. Prints Markdown.

Options that it does not know go to `bytefusion batch`. For Linux.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

CLI = Path(__file__).parents[1] / "cli.py"
COLOURS, SHAPES = ("red", "green", "blue", "yellow"), ("heart", "ring", "star")


def run(rows: int, words: list[str]) -> str:
    """No two prompts are the same, so none is found encoded."""
    with tempfile.TemporaryDirectory() as folder:
        prompts, report = Path(folder, "prompts.txt"), Path(folder, "report.json")
        texts = (f"a {COLOURS[row % 4]} {SHAPES[row % 3]}{spelt(row)}\n" for row in range(rows))
        prompts.write_text("".join(texts))
        places = ["--output-dir", Path(folder, "images"), "--report", report]
        command = [sys.executable, CLI, "batch", prompts, *places, *words]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
        if status:
            sys.exit("The batch failed.")
        found = json.loads(report.read_text())
    cells = (
        f"{found['drawn']:,}",
        f"{found['seconds']:.0f}",
        f"{found['pipeline_ms'] / rows:,.0f}",
        *(f"{found['busy'][part]:.1%}" for part in ("pipeline", "engines")),
        f"{usage.ru_maxrss * 1024 / 1e6:,.0f}",
    )
    return f"| {' | '.join(cells)} |"


def spelt(number: int) -> str:
    """In words that the demo model knows, as others would each bring a warning."""
    return "".join(f" {COLOURS[number >> shift & 3]}" for shift in range(0, 16, 2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--model", default="demo")
    given, rest = parser.parse_known_args()
    print("| Rows | Seconds | ms an image | In the pipeline | In engines | Peak MB |")
    print("|--:" * 6 + "|")
    for count in given.rows:
        print(run(count, ["--model", given.model, *rest]), flush=True)
