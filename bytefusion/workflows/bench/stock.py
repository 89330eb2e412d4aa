"""Stock diffusers as a contender, and the timing of any pipeline that is called like it."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from bytefusion.pictures import read_mask, read_picture
from bytefusion.pipelines.timing import Stopwatch
from bytefusion.settings import ImageSettings
from bytefusion.values import several
from bytefusion.workflows.bench.trial import Drawing, Work, take_turn

_AS_NAMED = (
    "height",
    "width",
    "guidance_scale",
    "guidance_rescale",
    "prompt_2",
    "negative_prompt",
    "negative_prompt_2",
)


def drawer(pipe: Any, work: Work, decode: tuple[Any, str]) -> Callable[[int], Drawing]:
    """`decode` is the object that decodes latents, and the name of its method."""
    image, device = work.image, torch.device(work.options.get("device", "cpu"))
    watch, asked = Stopwatch(device), {key: image[key] for key in _AS_NAMED}
    asked |= _pictures(ImageSettings(**image))
    if asked["negative_prompt_2"]:  # with no first one, diffusers takes zeros for both
        asked["negative_prompt"] = asked["negative_prompt"] or ""

    def timed(row: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            with watch.span(row):
                return method(*args, **kwargs)

        return run

    def draw(steps: int) -> Drawing:
        nonlocal watch
        watch = Stopwatch(device)
        timed("Pipeline", pipe)(
            work.prompt,
            num_inference_steps=steps,
            num_images_per_prompt=image["batch_size"],
            generator=torch.Generator().manual_seed(image["seed"]),
            # The one step that ends a start must run, whatever the strength.
            **asked | ({"strength": 1} if "strength" in asked and steps != image["steps"] else {}),
        )
        ms = {row: sum(watch.milliseconds(row)) for row in methods}
        ms["Other"] = watch.milliseconds("Pipeline")[0] - sum(ms.values())
        return Drawing(ms, len(watch.milliseconds("UNet")))

    pipe.set_progress_bar_config(disable=True)
    pipe.watermark = None
    modules = {"CLIP": pipe.text_encoder, "CLIP 2": pipe.text_encoder_2, "UNet": pipe.unet}
    if control := getattr(pipe, "controlnet", None):
        for index, net in enumerate(control.nets, 1):
            modules["ControlNet" + f" {index}" * (index > 1)] = net
    methods = {row: (module, "forward") for row, module in modules.items()} | {"VAE-Dec": decode}
    if image["input_image"]:
        methods["VAE-Enc"] = pipe.vae, "encode"
    for row, (owner, name) in methods.items():
        setattr(owner, name, timed(row, getattr(owner, name)))
    return draw


def _pictures(image: ImageSettings) -> dict[str, Any]:
    """The arguments that diffusers takes them by."""
    size, asked = (image.width, image.height), dict[str, Any]()
    if image.input_image:
        asked["image"] = read_picture(image.input_image, "--input-image", size, "white")
        asked |= {"strength": image.share}
        asked |= {"mask_image": read_mask(image.mask, size, asked["image"])} if image.mask else {}
    if sources := several(image.control_image):
        hints = [read_picture(source, "--control-image", size, "black") for source in sources]
        scales = (several(image.controlnet_scale) or [1]) * len(hints)
        asked["control_image" if image.input_image else "image"] = hints
        asked["controlnet_conditioning_scale"] = [*map(float, scales[: len(hints)])]
    return asked


def load(work: Work) -> Callable[[int], Drawing]:
    options = work.options
    device = torch.device(options["device"])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    shared = {"dtype": getattr(torch, options["dtype"]), "local_files_only": True}

    def read(kind: Any, place: str, variant: str | None, within: str = "", **more: Any) -> Any:
        if Path(place).is_dir():
            return kind.from_pretrained(
                place, variant=variant, use_safetensors=True, **shared, **more
            )
        configs = str(Path(options["configs"], within))
        return kind.from_single_file(place, config=configs, **shared, **more)

    vae = options["vae"]
    other = {"vae": read(diffusers.AutoencoderKL, **vae, within="vae")} if vae else {}
    if nets := [read(diffusers.ControlNetModel, **net) for net in options["controlnets"]]:
        other["controlnet"] = nets
    task = "Inpaint" if work.image["mask"] else "Img2Img" * bool(work.image["input_image"])
    kind = getattr(diffusers, f"StableDiffusionXL{'ControlNet' * bool(nets)}{task}Pipeline")
    pipe = read(kind, work.model, options["variant"], **other).to(device)
    class_name, config = options["scheduler"]
    pipe.scheduler = getattr(diffusers, class_name).from_config(config)
    for module in (pipe.unet, pipe.vae, *nets):
        module.to(memory_format=torch.channels_last)
    if options["compiled"]:
        if device.type == "cuda":
            pipe.unet.fuse_qkv_projections()
        # Freezing lets a CPU pack the weights once.
        best = "triton.cudagraphs" if device.type == "cuda" else "freezing"
        pipe.unet.forward = torch.compile(pipe.unet.forward, dynamic=False, options={best: True})
    return drawer(pipe, work, (pipe.vae, "decode"))


if __name__ == "__main__":
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
    take_turn(load)
