"""Options that several commands share, each declared once."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from bytefusion.precision import Precision
from bytefusion.settings import (
    PREDICTION_TYPES,
    SCHEDULERS,
    SPACINGS,
    BuildSettings,
    take_build_options,
)
from bytefusion.values import lora_of

Command = TypeVar("Command", bound=Callable[..., Any])


class _Place(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        # A shell leaves the ~ of --option=~/x as it is.
        return super().convert(os.path.expanduser(value), param, ctx)  # noqa: PTH111


FOLDER = _Place(file_okay=False, path_type=Path)
FILE = _Place(dir_okay=False, path_type=Path)


class _Lora(click.ParamType[tuple[Path, float]]):
    name = "PATH[:WEIGHT]"

    def convert(self, value: Any, *_: Any) -> tuple[Path, float]:
        return lora_of(value)


def _repeated(*names: str, **details: Any) -> Callable[[Any], Any]:
    """None if it is not given, like the others."""
    return click.option(*names, multiple=True, callback=lambda *given: given[2] or None, **details)


_PRECISION_HELP = {
    Precision.FP32: "32-bit float. With no such flag: the 16-bit float native here, else FP32.",
    Precision.FP16: "16-bit float.",
    Precision.BF16: "16-bit brain float.",
    Precision.INT8: "Quantize the UNet, and SDXL's VAE decoder, to INT8.",
    Precision.FP8: "Quantize the UNet to FP8.",
}


def _together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


cache_dir = click.option(
    "--cache-dir", type=FOLDER, help="[default: $BYTEFUSION_CACHE, else your cache folder]"
)
model = _together(
    click.option(
        "--model",
        "--version",
        metavar="NAME",
        help="xl-1.0, xl-turbo, demo, a Hub id, a diffusers folder or a .safetensors file. "
        "[default: xl-1.0, or demo where the command says so]",
    ),
    click.option(
        "--model-config",
        type=FOLDER,
        help="A diffusers folder with a single file's configs and tokenizers. [default: the Hub's]",
    ),
    click.option(
        "--prediction-type",
        type=click.Choice(PREDICTION_TYPES, case_sensitive=False),
        help="What the UNet predicts, if its files do not say or are wrong. [default: the model's]",
    ),
    click.option("--vae", metavar="NAME", help="Another VAE: a folder, a file or a Hub id."),
    _repeated("--lora", "loras", type=_Lora(), help="A LoRA and its weight. Repeat it for more."),
    click.option("--refiner", metavar="NAME", help="A refiner, which makes the last steps."),
    _repeated("--controlnet", metavar="NAME", help="A folder, a file or a Hub id. Repeatable."),
    click.option(
        "--backend",
        default="auto",
        metavar="NAME",
        help="tensorrt, tensorrt-rtx, openvino, onnxruntime or torch. [default: the fastest here]",
    ),
    click.option("--device", metavar="NAME", help="cpu, cuda or cuda:N."),
    cache_dir,
)
calibration = _together(
    click.option(
        "--calibration-prompts", type=FILE, help="A text file with a prompt on each line."
    ),
    click.option("--calibration-size", type=int, help="How many prompts to calibrate on."),
    click.option("--calibration-steps", type=int, help="Denoising steps for each of them."),
    click.option(
        "--calibration-images",
        type=FOLDER,
        help="Pictures for a ControlNet or an inpainting UNet. [default: synthetic ones]",
    ),
    click.option(
        "--calibrate-loras", is_flag=True, help="Calibrate with the LoRAs in, anew for each set."
    ),
)
_graph = _together(
    click.option(
        "--target", metavar="smNN", help="Build for this GPU, such as sm89 (tensorrt-rtx)."
    ),
    *(click.option(f"--{p}", is_flag=True, help=text) for p, text in _PRECISION_HELP.items()),
    click.option(
        "--quant-level",
        "--quantization-level",
        type=float,
        metavar="LEVEL",
        help="1 convolutions, 2 + feed-forward, 2.5 + Q/K/V, 3 + other linears, 4 + attention. "
        "[default: 2.5 for INT8, 4 for FP8]",
    ),
    click.option("--recipe", type=FILE, help="A TOML file with a level and per-layer overrides."),
    click.option(
        "--float-precision",
        metavar="FORMAT",
        help="fp32, fp16 or bf16, for all that is not quantized. [default: the native 16-bit one]",
    ),
    click.option(
        "--vae-precision",
        metavar="FORMAT",
        help="fp32, fp16, bf16, or int8 for the decoder. "
        "[default: int8 for SDXL's with --int8, else the other modules' float]",
    ),
    click.option(
        "--mha-max-seq-len",
        type=int,
        help="At level 4, longer attention stays float. [default: 512 for INT8, none for FP8]",
    ),
    calibration,
    _repeated("--statistics", type=FILE, help="A file from `calibrate --output`. Repeatable."),
    click.option("--onnx-dir", type=FOLDER, help="Keep ONNX files here, not in the cache."),
)
_SIDE_HELP = "Pixels, a multiple of 8{}. [default: the model's]"
_BATCH_HELP = "Images denoised together{}. [default: 1]"
graph = _together(
    _graph,
    *(click.option(side, type=int, help=_SIDE_HELP.format("")) for side in ("--height", "--width")),
)
_engine = _together(
    click.option("--engine-dir", type=FOLDER, help="Keep engines here, not in the cache."),
    click.option(
        "--optimization-level",
        type=int,
        metavar="0-5",
        help="TensorRT's builder optimization level. [default: 4 for 8-bit engines, else 3]",
    ),
    click.option(
        "--refit", is_flag=True, help="TensorRT engines that take LoRAs with no new build."
    ),
    click.option(
        "--vae-tile",
        type=int,
        metavar="PIXELS",
        help="Decode images larger than this square in tiles; 0 never does. "
        "[default: the largest that suits the device's memory]",
    ),
    click.option(
        "--guidance-scale", type=float, help="0 to 100; 1 or less is off. [default: the model's]"
    ),
)
engine = _together(_engine, click.option("--batch-size", type=int, help=_BATCH_HELP.format("")))
max_prompt_tokens = click.option(
    "--max-prompt-tokens", type=int, help="The longest prompt. [default: 75]"
)
# In place of `graph` and `engine`, for a dynamic engine.
spans = _together(
    _graph,
    _engine,
    *(
        click.option(side, metavar="SIZES", help=_SIDE_HELP.format(": 768, 512-1024 or 768,1344"))
        for side in ("--height", "--width")
    ),
    click.option("--batch-size", metavar="SIZES", help=_BATCH_HELP.format(": 2, 1-4 or 1,4")),
    max_prompt_tokens,
    click.option(
        "--img2img", is_flag=True, help="Also the VAE's encoder, for img2img and inpaint."
    ),
)
low_vram = click.option(
    "--low-vram", is_flag=True, help="Hold one engine in memory at a time. The image is the same."
)
_schedule = _together(
    click.option("--steps", "--denoising-steps", type=int, help="[default: the model's]"),
    click.option(
        "--scheduler", metavar="NAME", help=f"{', '.join(SCHEDULERS)}. [default: the model's]"
    ),
    click.option(
        "--timestep-spacing",
        type=click.Choice(SPACINGS, case_sensitive=False),
        help="Lightning needs trailing. [default: the model's]",
    ),
    click.option("--guidance-rescale", type=float, help="0 to 1, against overexposure."),
    click.option(
        "--fast", is_flag=True, help="Call the UNet on some steps, and forecast the rest."
    ),
    click.option(
        "--fast-calls", type=int, help="How many; implies --fast. [default: 40% of steps]"
    ),
    click.option(
        "--refiner-start", type=float, help="Where it takes over, from 0 to 1. [default: 0.8]"
    ),
    click.option("--negative-prompt", help="What the image should not show."),
)
_scene = _together(
    click.option("--seed", type=int, help="Image i of the run uses seed + i. [default: 0]"),
    click.option("--prompt-2", help="Another prompt for the second text encoder."),
    click.option("--negative-prompt-2", help="Another negative one for it."),
    _repeated("--control-image", type=FILE, help="What a ControlNet follows; one for each."),
    _repeated("--controlnet-scale", type=float, help="One for all, or one for each. [default: 1]"),
)
sampling = _together(
    _schedule,
    _scene,
    click.option("--batch-count", type=int, help="Batches for each prompt. [default: 1]"),
    click.option("--num-warmup-runs", type=int, help="Untimed runs made first. [default: 0]"),
)
output_dir = click.option("--output-dir", type=FOLDER, default="output", show_default=True)
report = click.option("--report", type=FILE, help="Also write the results to this JSON file.")
drawing = _together(model, graph, engine, low_vram, sampling, output_dir, report)


def without(*names: str) -> Callable[[click.Command], click.Command]:
    """Hides shared options that this command refuses, with its reason."""

    def hide(command: click.Command) -> click.Command:
        for option in command.params:
            if isinstance(option, click.Option) and option.name in names:
                option.hidden = True
        return command

    return hide


def pictures(*required: str) -> Callable[[Command], Command]:
    """For img2img and inpaint, and for the commands that measure them."""
    own = {
        "--input-image": (FILE, "The picture to start from. It gives the default size."),
        "--mask": (FILE, "Repaint only where this is white or transparent."),
        "--strength": (float, "The share of the steps that run. [default: 0.3; 0.9999 in a mask]"),
    }
    return _together(
        *(
            click.option(name, type=kind, required=name in required, help=text)
            for name, (kind, text) in own.items()
        )
    )


serving = _together(model, graph, _engine, _schedule)
batching = _together(
    model, graph, engine, low_vram, _schedule, _scene, pictures(), output_dir, report
)


def take_precision(options: dict[str, Any]) -> Precision | None:
    flags = [precision for precision in Precision if options.pop(precision, False)]
    if len(flags) > 1:
        raise click.UsageError(f"Choose one of {' and '.join(f'--{flag}' for flag in flags)}.")
    return flags[0] if flags else None


def split(options: dict[str, Any]) -> tuple[BuildSettings, dict[str, Any]]:
    """The build settings, and the image options that are left."""
    precision = take_precision(options)
    return BuildSettings(precision=precision, **take_build_options(options)), options
