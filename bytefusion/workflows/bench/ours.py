"""One of our configurations as a contender."""

from __future__ import annotations

import logging
from collections.abc import Callable

import torch

from bytefusion.pipelines.pipeline import Pipeline
from bytefusion.pipelines.text import Embeddings
from bytefusion.workflows.bench.trial import Drawing, Work, take_turn

_ONCE_PER_MODEL = ("calibrate", "reference")


def load(work: Work) -> Callable[[int], Drawing]:
    build = work.options["build"]
    pipe = Pipeline.load(work.model, **build)
    if (device := pipe.stages.backend.device).type == "cuda":
        torch.cuda.set_device(device)

    def draw(steps: int) -> Drawing:
        calls = work.options["fast_calls"] if steps == work.image["steps"] else None
        own = {"steps": steps, "fast": False, "fast_calls": calls}
        if steps != work.image["steps"]:  # the one step that ends a start is the UNet's
            own["strength"] = work.image["input_image"] and 1
            own["refiner_start"] = build["refiner"] and 1
        once = {"batch_count": 1, "num_warmup_runs": 0}
        pipe.embeddings = Embeddings()  # the others encode the prompt every time
        latency = pipe(work.prompt, **{**work.image, **own, **once}).latency
        return Drawing(
            {module.name: module.ms for module in latency.modules},
            next(module.calls for module in latency.modules if module.name == "UNet"),
            sum(latency.setup_ms.get(stage, 0) for stage in _ONCE_PER_MODEL),
        )

    return draw


if __name__ == "__main__":
    logging.basicConfig(format="  %(message)s")
    logging.getLogger("bytefusion").setLevel(logging.INFO)
    # The process that started this one has already given the warnings.
    logging.root.handlers[0].addFilter(lambda record: record.levelno != logging.WARNING)
    take_turn(load)
