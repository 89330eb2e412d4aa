"""optimum's ONNX Runtime pipeline. As a script, `ort.py float SOURCE FOLDER` converts a model."""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
from optimum.onnxruntime import ORTStableDiffusionXLPipeline

from bytefusion.workflows.bench.stock import drawer
from bytefusion.workflows.bench.trial import take_turn


def convert(model, folder):
    from optimum.exporters.onnx import main_export

    # Folding and validating each need another copy of the weights in memory.
    main_export(
        model,
        folder,
        "text-to-image",
        do_validation=False,
        do_constant_folding=False,
        no_post_process=True,
    )


def load(work):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    pipe = ORTStableDiffusionXLPipeline.from_pretrained(work.model, session_options=options)
    return drawer(pipe, work, (pipe.vae_decoder, "forward"))


if __name__ == "__main__":
    if sys.argv[1:]:
        convert(*sys.argv[2:])
    else:
        take_turn(load)
