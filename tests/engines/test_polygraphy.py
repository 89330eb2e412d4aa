"""NVIDIA's Polygraphy as an oracle: its runners share no code with our backends."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bytefusion import BytefusionError
from bytefusion.engines.onnxruntime import import_onnxruntime
from bytefusion.models.components import Shapes
from bytefusion.pipelines.checks import check_engine, get_check_reference
from bytefusion.pipelines.stages import Stages
from bytefusion.settings import BuildSettings
from oracle import relative_error

pytest.importorskip("polygraphy")
from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx

SHAPES = {
    "text_encoder": Shapes(),
    "text_encoder_2": Shapes(),
    "unet": Shapes(2, 16, 16),
    "vae_decoder": Shapes(1, 16, 16),
    "vae_encoder": Shapes(1, 16, 16),
}
QUANTIZED_UNETS = [("unet", "int8"), ("unet", "fp8")]


def run_runner(runner, inputs):
    """Return the outputs of an active Polygraphy runner, which checks names, types and shapes."""
    outputs = runner.infer({name: value.contiguous().numpy() for name, value in inputs.items()})
    return {name: torch.tensor(value) for name, value in outputs.items()}


@pytest.mark.parametrize(("name", "precision"), [*((n, "fp32") for n in SHAPES), *QUANTIZED_UNETS])
def test_tensorrts_onnx_file_passes_the_check_in_polygraphys_onnx_runtime(name, precision):
    onnxruntime = import_onnxruntime()  # with its telemetry off
    settings = BuildSettings(backend="tensorrt", precision=precision, float_precision="fp32")
    stages = Stages("demo", settings, building=False, running=False)
    # The file as written: ONNX Runtime's own Q/DQ fusions change the arithmetic.
    level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    path = stages.onnx(name, SHAPES[name]).path
    with OnnxrtRunner(SessionFromOnnx(str(path), graph_optimization_level=level)) as runner:
        assert list(runner.get_input_metadata(use_numpy_dtypes=False)) == list(
            stages.components[name].inputs
        )
        check_engine(stages, name, SHAPES[name], lambda inputs: run_runner(runner, inputs))


def test_the_documented_command_runs(cli, tmp_path, monkeypatch):
    """Without `--trt`, which needs TensorRT and a GPU."""
    page = (Path(__file__).parents[2] / "docs" / "backends.md").read_text()
    script = re.search(r"(?s)## Checking with Polygraphy.*?```sh\n(.*?)```", page)[1]
    export_words, run_words = map(shlex.split, script.replace("\\\n", "").splitlines())
    assert cli(*export_words[1:]).exit_code == 0
    (path,) = tmp_path.glob(run_words[2])
    options = [word for word in run_words[3:] if word not in ("--trt", "--strongly-typed")]
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    command = [sys.executable, "-c", "from polygraphy.tools import main; main()", "run", path]
    result = subprocess.run([*command, *options], capture_output=True, text=True)
    assert "PASSED" in result.stdout, result.stdout + result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "precision"), [*((n, "fp16") for n in SHAPES), *QUANTIZED_UNETS])
def test_our_tensorrt_runner_agrees_with_polygraphys(name, precision):
    pytest.importorskip("tensorrt")
    from polygraphy.backend import trt

    try:
        stages = Stages("demo", BuildSettings(backend="tensorrt", precision=precision))
    except BytefusionError as error:
        pytest.skip(str(error))
    shapes = SHAPES[name]
    reference = get_check_reference(stages, name, shapes)
    inputs = {key: reference[key][: shapes.batch] for key in stages.components[name].inputs}
    engine = stages.load(name, shapes, stages.engine(name, shapes))
    engine(inputs)
    actual_outputs = engine(inputs)  # the second call replays the CUDA graph

    profile = trt.Profile()
    for key, value in inputs.items():
        profile.add(key, *[tuple(value.shape)] * 3)
    network = trt.NetworkFromOnnxPath(str(stages.onnx(name, shapes).path), strongly_typed=True)
    builder = trt.EngineFromNetwork(network, trt.CreateConfig(profiles=[profile]))
    with trt.TrtRunner(builder) as runner:
        check_engine(stages, name, shapes, lambda inputs: run_runner(runner, inputs))
        expected_outputs = run_runner(runner, inputs)
    # Two builds choose different kernels, so 8-bit values round differently.
    tolerance = 0.02 if precision == "fp16" else 0.05
    for key, expected in expected_outputs.items():
        assert relative_error(actual_outputs[key].cpu(), expected) < tolerance
