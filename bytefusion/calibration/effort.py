"""What calibration runs: the prompts, and how much work suits the model and the device."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from pathlib import Path

from bytefusion.calibration.prompts import read_prompts
from bytefusion.errors import BytefusionError
from bytefusion.models.checkpoint import Checkpoint
from bytefusion.models.stored import stored_bytes
from bytefusion.pictures import size_of
from bytefusion.settings import BuildSettings, Place
from bytefusion.values import expanded

PROMPTS = Path(__file__).with_name("prompts.txt")
LARGE_BYTES = {"unet": 200e6, "vae": 100e6}
FIRST_SEED = 2**40  # far from the seeds that people draw and compare with


@dataclass(frozen=True)
class Effort:
    prompts: tuple[str, ...]  # run i denoises prompt i from seed FIRST_SEED + i
    steps: int
    side: int
    guidance_scale: float
    batch_size: int
    probes: int  # the runs that are made again, shorter and smaller, to measure sensitivity
    probe_side: int
    images: tuple[Path, ...]  # for ControlNets and inpainting UNets; synthetic ones if none

    @property
    def probe_steps(self) -> int:
        return min(self.steps, 6)


def is_large(checkpoint: Checkpoint, folder: str = "unet") -> bool:
    return stored_bytes(checkpoint.parts[folder]) > LARGE_BYTES[folder]


def effort_for(checkpoint: Checkpoint, settings: BuildSettings, gpu: bool) -> Effort:
    usual = checkpoint.image_settings()
    if not is_large(checkpoint):
        size, steps, side, batch_size = 128, 5, usual.height, 16
        probes, probe_side = 8, side
    elif gpu:
        size, steps, side, batch_size = 64, 10, usual.height, 1
        probes, probe_side = 4, min(side, 512)
    else:
        size, steps, side, batch_size = 4, 4, min(usual.height, 512), 1
        probes, probe_side = 1, min(side, 256)
    if settings.calibration_prompts is None:
        prompts = checkpoint.card.get("calibration_prompts") or read_prompts(PROMPTS)
    else:
        prompts = read_prompts(settings.calibration_prompts)
        size = len(prompts)
    size = settings.calibration_size or size
    return Effort(
        tuple(itertools.islice(itertools.cycle(prompts), size)),
        # Four steps at least, so that a one-step model's statistics also hold for a few.
        settings.calibration_steps or min(steps, max(usual.steps, 4)),
        side,
        usual.guidance_scale,
        batch_size,
        min(probes, size),
        probe_side,
        () if settings.calibration_images is None else _images_in(settings.calibration_images),
    )


def _images_in(place: Place) -> tuple[Path, ...]:
    folder = expanded(place)
    if not (paths := sorted(path for path in folder.glob("[!.]*") if path.is_file())):
        raise BytefusionError(f"--calibration-images {folder} is not a folder with pictures in it.")
    for path in paths:
        size_of(path, "--calibration-images")
    return tuple(paths)
