"""Command lines that repeat a run with one thing changed."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from bytefusion.pipelines.stages import Stages
from bytefusion.precision import Precision
from bytefusion.settings import ImageSettings, Place
from bytefusion.values import several
from bytefusion.workflows.configurations import CHOICE, only_for_8_bits


@dataclass(frozen=True)
class Commands:
    model: Place
    stages: Stages
    image_options: Mapping[str, Any]

    @property
    def image(self) -> ImageSettings:
        return self.stages.checkpoint.image_settings(**self.image_options)

    def line(self, verb: str, **changes: Any) -> str:
        """A change to None leaves that option out."""
        settings = self.stages.settings
        own = {f.name: x for f in fields(settings) if (x := getattr(settings, f.name)) != f.default}
        words = ["bytefusion", verb]
        for name, value in {"model": self.model, **own, **self.image_options, **changes}.items():
            if name == "precision":
                words += [f"--{value.lower()}"] if value else []
            elif name == "calibration_prompts" and isinstance(value, list | tuple):
                words += ["--statistics", str(self.stages.statistics_file())]  # no option takes it
            else:
                option = "--lora" if name == "loras" else "--" + name.replace("_", "-")
                words += [word for one in several(value) for word in _words(option, one)]
        return shlex.join(words)

    def run(self, **changes: Any) -> str:
        return self.line("build" if self.stages.settings.target else "txt2img", **changes)

    def run_as(self, precision: Precision) -> str:
        """In another format, at its own default level."""
        unused = (
            ["mha_max_seq_len"] if precision.quantized else only_for_8_bits(self.stages.settings)
        )
        return self.run(**dict.fromkeys((*CHOICE, *unused)) | {"precision": precision})

    def tune(self) -> str:
        return self.line("tune", **dict.fromkeys((*CHOICE, "mha_max_seq_len", "target")))


def _words(option: str, value: object) -> list[str]:
    if isinstance(value, bool):
        return [option] * value
    if isinstance(value, int | float):
        return [option, str(value).removesuffix(".0")]
    return [option, ":".join(map(str, several(value)))]
