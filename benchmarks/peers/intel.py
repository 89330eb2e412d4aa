"""optimum-intel on OpenVINO. As a script, `intel.py FORM SOURCE FOLDER` converts a model."""

import shutil
import sys
from pathlib import Path

sys.modules["openvino_telemetry"] = None  # so that nothing is sent

from optimum.intel import OVConfig, OVStableDiffusionXLPipeline

from bytefusion.workflows.bench.stock import drawer
from bytefusion.workflows.bench.trial import take_turn


def export(source, folder):
    from optimum.exporters.openvino import main_export

    main_export(source, folder, "text-to-image", ov_config=OVConfig(dtype="fp16"))


def quantize(source, folder):
    """NNCF's full INT8 on the UNet of an exported model, attention included.

    SmoothQuant and bias correction are off, to save memory. That and the random calibration inputs
    can only cost quality, which is not measured here.
    """
    import nncf
    import numpy as np
    import openvino

    path = Path("unet", "openvino_model.xml")
    unet = openvino.Core().read_model(source / path)
    shapes = {"sample": (1, 4, 32, 32), "encoder_hidden_states": (1, 77, 2048), "timestep": (1,)}
    shapes |= {"text_embeds": (1, 1280), "time_ids": (1, 6)}
    random = np.random.default_rng(0)
    sample = {
        port.any_name: random.normal(size=shapes[port.any_name]).astype(
            port.element_type.to_dtype()
        )
        for port in unet.inputs
    }
    lean = nncf.AdvancedQuantizationParameters(
        disable_bias_correction=True,
        smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(convolution=-1, matmul=-1),
        overflow_fix=nncf.OverflowFix.DISABLE,
    )
    unet = nncf.quantize(
        unet,
        nncf.Dataset([sample]),
        subset_size=1,
        model_type=nncf.ModelType.TRANSFORMER,
        advanced_parameters=lean,
    )
    shutil.copytree(source, folder, copy_function=lambda old, new: Path(new).hardlink_to(old))
    for file in (folder / "unet").glob("openvino_model.*"):
        file.unlink()
    openvino.save_model(unet, folder / path)


def load(work):
    image, config = work.image, {"PERFORMANCE_HINT": "LATENCY", "CACHE_DIR": ""}
    pipe = OVStableDiffusionXLPipeline.from_pretrained(work.model, compile=False, ov_config=config)
    batch = 1 if image["guidance_scale"] > 1 else -1  # a static one is always doubled
    pipe.reshape(batch, image["height"], image["width"], image["batch_size"])
    pipe.compile()
    return drawer(pipe, work, (pipe.vae_decoder, "forward"))


if __name__ == "__main__":
    if sys.argv[1:]:
        {"float": export, "int8": quantize}[sys.argv[1]](*map(Path, sys.argv[2:]))
    else:
        take_turn(load)
