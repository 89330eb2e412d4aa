"""A denoiser cut in two: what is the same at every step, and what each step must compute."""

from __future__ import annotations

from dataclasses import replace

from bytefusion.calibration.recipe import PROMPT_READERS
from bytefusion.graphs.lowering import Lowering
from bytefusion.models.components import CONTROL, DENOISERS, Axes, Component, Shapes
from bytefusion.models.stored import Stored

PROMPT = "encoder_hidden_states"
HINT = "controlnet_cond_embedding"  # the control image, as a ControlNet's first block reads it
PROMPT_FILE = "prompt.onnx"
STEP_FILE = "step.onnx"
EVEN_STEP_FILE = "step-even.onnx"  # faster, for the sizes at which every upsampler doubles


def is_cut(component: Component, lowering: Lowering) -> bool:
    return lowering.cut_unet and component.kind in DENOISERS


def cut(unet: Component, lowering: Lowering) -> tuple[Component, Component]:
    """The prompt's part and the step's. Keys, values and a ControlNet's hint pass between them."""
    leading = ("tokens", "batch") if lowering.token_rows else ("batch", "tokens")
    context: dict[str, Axes] = {
        name.removesuffix(".weight"): (*leading, shape[0])
        for name, shape in Stored(unet.part).shapes.items()
        if name.removesuffix(".weight").endswith(PROMPT_READERS)
    }
    once = {PROMPT: unet.inputs[PROMPT]} if context else {}
    if CONTROL in unet.inputs:
        once[CONTROL] = unet.inputs[CONTROL]
        context[HINT] = ("batch", unet.config["block_out_channels"][0], "height", "width")
    unet = replace(unet, dtypes=dict.fromkeys(context, lowering.floats.dtype))
    others = {name: axes for name, axes in unet.inputs.items() if name not in (PROMPT, CONTROL)}
    return replace(unet, inputs=once, outputs=context), replace(unet, inputs=others | context)


def step_file(unet: Component, shapes: Shapes) -> str:
    multiple = 1 << (len(unet.config["block_out_channels"]) - 1)
    return STEP_FILE if shapes.height % multiple or shapes.width % multiple else EVEN_STEP_FILE
