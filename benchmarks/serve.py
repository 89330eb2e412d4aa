"""What the server adds to a request, and how it holds up under many. Prints Markdown.

It starts `bytefusion serve` on loopback. Options that it does not know go to that command.
"""

from __future__ import annotations

import argparse
import base64
import io
import re
import socket
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2 as httpx
import numpy as np
import psutil
from PIL import Image

from bytefusion import Pipeline

CLI = Path(__file__).parents[1] / "cli.py"
PATH = "/v1/images/generations"
PROMPTS = [f"a {c} {s}" for c in ("red", "green", "blue") for s in ("heart", "ring", "star")]


@contextmanager
def server(words: list[str]) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, CLI, "serve", "--port", str(port), *words]
    url = f"http://127.0.0.1:{port}"
    with psutil.Popen(command) as process, httpx.Client(base_url=url, trust_env=False) as http:
        try:
            http.timeout = None
            while process.poll() is None:
                with suppress(httpx.ConnectError):
                    if http.get("/ready").status_code == 200:
                        break
                time.sleep(0.5)
            yield http, process
        finally:
            process.terminate()


def overhead(args: argparse.Namespace, words: list[str]) -> None:
    """From the client's sending to its having the last byte, less what Server-Timing names."""
    rows = []
    with server(words) as (http, _):
        for index in range(args.requests or 200):
            start = time.perf_counter()
            answer = http.post(PATH, json={"prompt": PROMPTS[index % len(PROMPTS)], "seed": index})
            whole = 1000 * (time.perf_counter() - start)
            timing = dict(re.findall(r"([\w-]+);dur=([\d.]+)", answer.headers["server-timing"]))
            own = float(timing["pipeline"]), float(timing["encode"])
            rows.append((*own, whole - sum(own)))
    print("| ms | Pipeline | Encoding | Added |\n|---|--:|--:|--:|")
    for name, rank in (("Median", 50), ("99th percentile", 99)):
        print(f"| {name} | {' | '.join(f'{ms:.1f}' for ms in np.percentile(rows, rank, 0))} |")


def load(args: argparse.Namespace, words: list[str]) -> None:
    """Every request has a seed of its own, and every image is drawn again to check it."""
    count, memory = args.requests or 2000, []

    def ask(index: int) -> tuple[int, str | None]:
        answer = http.post(PATH, json={"prompt": PROMPTS[index % len(PROMPTS)], "seed": index})
        if index % (count // 10) == 0 or index == count - 1:
            memory.append(process.memory_info().rss / 1e6)
        if answer.status_code != 200:
            time.sleep(args.pause)
            return answer.status_code, None
        return 200, answer.json()["data"][0]["b64_json"]

    with server(words) as (http, process), ThreadPoolExecutor(args.clients) as clients:
        start, answers = time.perf_counter(), list(clients.map(ask, range(count)))
        seconds = time.perf_counter() - start
    pipe, wrong = Pipeline.load(args.model, precision="int8"), 0
    for index, (_, text) in enumerate(answers):
        if text:
            own = pipe(PROMPTS[index % len(PROMPTS)], seed=index, steps=args.steps).images[0]
            wrong += Image.open(io.BytesIO(base64.b64decode(text))).tobytes() != own.tobytes()
    print(f"Statuses: {dict(Counter(status for status, _ in answers))} in {seconds:.0f} s")
    print(f"Wrong images: {wrong}")
    print(f"Resident MB at each tenth: {', '.join(f'{size:.0f}' for size in memory)}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (overhead, load)}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default="demo")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--requests", type=int, help="default: 200 for overhead, 2,000 for load")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--pause", type=float, default=1, help="a client's seconds after a 429")
    given, rest = parser.parse_known_args()
    parts[given.part](given, ["--model", given.model, "--int8", f"--steps={given.steps}", *rest])
