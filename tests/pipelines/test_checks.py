"""The check on every engine: injected faults fail it, and healthy engines pass."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import adapters
from bytefusion import Pipeline
from bytefusion.engines.deviation import measure_deviation
from bytefusion.engines.reference import WrongOutput, find_fault
from bytefusion.engines.simulation import round_mantissa
from bytefusion.engines.tensorrt.lowering import get_classic_lowering
from bytefusion.graphs.parts import PROMPT
from bytefusion.models.components import Shapes, components_of
from bytefusion.models.opening import open_checkpoint
from bytefusion.models.weights import Weights
from bytefusion.pipelines import checks, references
from bytefusion.pipelines.stages import Stages
from bytefusion.precision import Precision
from bytefusion.settings import BuildSettings

SHAPES = Shapes(2, 16, 16)
CONFIGURATIONS = [
    ("torch", "fp32"),
    ("torch", "bf16"),
    ("torch", "int8"),
    ("torch", "fp8"),
    ("openvino", "int8"),
    ("onnxruntime", "int8"),
    ("tensorrt graph", "fp8"),
]
SKIPPED_BLOCK = "down_blocks.1.attentions.1.transformer_blocks.0"


def create_stages(backend, **options):
    """`tensorrt graph` is TensorRT's ONNX file in ONNX Runtime."""
    name = "onnxruntime" if backend == "tensorrt graph" else backend
    stages = Stages("demo", BuildSettings(backend=name, device="cpu", **options))
    if backend == "tensorrt graph":
        stages.backend.lowering = get_classic_lowering
    return stages


def load_engine(stages, name="unet", shapes=SHAPES):
    return stages.load(name, shapes, stages.engine(name, shapes))


@pytest.fixture(scope="module")
def load_healthy_engine():
    @cache
    def load(backend, precision):
        stages = create_stages(backend, precision=precision)
        return stages, load_engine(stages)

    return load


def change_outputs(change):
    return lambda engine: lambda inputs: {n: change(y) for n, y in engine(inputs).items()}


def change_input(name, change):
    return lambda engine: lambda inputs: engine({**inputs, name: change(inputs[name])})


def keep_first_prompt(engine):
    first_inputs = {}
    return lambda inputs: engine(
        {**inputs, PROMPT: first_inputs.setdefault(PROMPT, inputs[PROMPT])}
    )


FAULTS = {
    "rows swapped": change_outputs(lambda output: output.flip(0)),
    "rows copied": change_outputs(lambda output: output[[0, 0]]),
    "output x0.9": change_outputs(lambda output: 0.9 * output),
    "latents swapped": change_input("sample", lambda sample: sample.flip(0)),
    "timestep copied": change_input("time_features", lambda features: features[[0, 0]]),
    "prompts swapped": change_input(PROMPT, lambda prompts: prompts.flip(0)),
    "prompt ignored": change_input(PROMPT, torch.zeros_like),
    "stale prompt": keep_first_prompt,
}


@pytest.mark.parametrize(("backend", "precision"), CONFIGURATIONS)
def test_a_healthy_engine_passes_and_each_injected_fault_fails(
    load_healthy_engine, backend, precision
):
    stages, engine = load_healthy_engine(backend, precision)
    checks.check_engine(stages, "unet", SHAPES, engine)
    for fault_name, inject_fault in FAULTS.items():
        with pytest.raises(WrongOutput, match="differs from PyTorch FP32"):
            checks.check_engine(stages, "unet", SHAPES, inject_fault(engine))
            pytest.fail(f"{fault_name} was not detected")


@pytest.mark.parametrize(("backend", "precision"), CONFIGURATIONS[2:])
def test_an_engine_that_skips_a_block_fails(backend, precision, tmp_path, monkeypatch):
    read_weight = Weights.__getitem__

    def read_without_block(weights, name):
        """A block whose three output projections are zero passes its input through."""
        value = read_weight(weights, name)
        is_output_projection = ".to_out.0." in name or ".ff.net.2." in name
        return 0 * value if name.startswith(SKIPPED_BLOCK) and is_output_projection else value

    stages = create_stages(backend, precision=precision, onnx_dir=tmp_path, engine_dir=tmp_path)
    stages.recipe("unet", SHAPES)
    with monkeypatch.context() as patch:
        patch.setattr(Weights, "__getitem__", read_without_block)
        engine = load_engine(stages)
    with pytest.raises(WrongOutput, match="its output 'prediction' has"):
        checks.check_engine(stages, "unet", SHAPES, engine)


@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("text_encoder_2", Shapes(), {"precision": "bf16"}),
        ("vae_encoder", Shapes(1, 8, 8), {"precision": "bf16"}),
        ("vae_decoder", Shapes(1, 8, 8), {"vae_precision": "int8"}),
    ],
)
def test_other_components_pass_unless_scaled(name, shapes, options):
    stages = create_stages("torch", **options)
    engine = load_engine(stages, name, shapes)
    checks.check_engine(stages, name, shapes, engine)
    with pytest.raises(WrongOutput):
        checks.check_engine(stages, name, shapes, FAULTS["output x0.9"](engine))


def test_an_engine_calibrated_on_one_prompt_passes_and_is_still_checked():
    options = {"calibration_prompts": ["a red circle on white"], "calibration_steps": 2}
    stages = create_stages("torch", precision="int8", quant_level=3, **options)
    engine = load_engine(stages)
    checks.check_engine(stages, "unet", SHAPES, engine)
    for inject_fault in FAULTS.values():
        with pytest.raises(WrongOutput):
            checks.check_engine(stages, "unet", SHAPES, inject_fault(engine))


def test_a_strong_lora_passes_with_reused_statistics(tmp_path):
    tensors = adapters.kohya("unet", adapters.pairs("unet", size=0.5))
    lora = adapters.write(tmp_path / "strong.safetensors", tensors)
    assert Pipeline.load("demo", backend="torch", precision="int8", loras=[lora])(
        "a", steps=1
    ).images


def test_a_new_image_size_loads_the_fp32_module_once(monkeypatch):
    monkeypatch.setattr(checks, "_DENOISER_PROBE_SIDE", 16)
    stages = create_stages("torch", precision="fp8")
    checks.check_engine(stages, "unet", SHAPES, load_engine(stages))
    larger_shapes = replace(SHAPES, width=19)
    engine = load_engine(stages, shapes=larger_shapes)
    loaded_names = []
    load_module = references.TorchModule

    def record_load(component, *args, **options):
        loaded_names.append(component.name)
        return load_module(component, *args, **options)

    monkeypatch.setattr(references, "TorchModule", record_load)
    checks.check_engine(stages, "unet", larger_shapes, engine)
    assert loaded_names == ["unet"]


def test_every_row_has_its_own_sample_and_the_last_changes_only_the_prompt():
    stages = create_stages("torch")
    reference = checks.get_check_reference(stages, "unet", Shapes(3, 4, 4))
    for name in ("sample", "text_embeds", PROMPT):
        assert len(reference[name][:3].unique(dim=0)) == 3
    changed_inputs = [
        name
        for name in stages.components["unet"].inputs
        if not torch.equal(reference[name][2], reference[name][3])
    ]
    assert changed_inputs == [PROMPT]


@pytest.mark.parametrize("faulty_with_zeros", [True, False])
def test_the_paths_with_and_without_a_zero_negative_prompt_are_checked(
    load_healthy_engine, faulty_with_zeros
):
    stages, engine = load_healthy_engine("torch", "fp32")

    def run_with_one_faulty_path(inputs):
        has_zero_negative = not inputs[PROMPT][0].any()
        is_faulty = has_zero_negative == faulty_with_zeros
        return (FAULTS["output x0.9"](engine) if is_faulty else engine)(inputs)

    with pytest.raises(WrongOutput):
        checks.check_engine(stages, "unet", SHAPES, run_with_one_faulty_path)


@given(st.integers(0, 1000), st.floats(0.02, 0.15))
def test_faults_below_the_rounding_noise_fail_at_full_size(seed, noise_level):
    """As in SDXL, where the noise in the latents dominates the prediction."""
    unet = components_of(open_checkpoint("demo"))["unet"]
    shapes = Shapes(2, 128, 128)
    generator = torch.Generator().manual_seed(seed)
    prediction, engine_noise, simulated_noise = torch.randn(3, 3, 4, 128, 128, generator=generator)
    prediction[2] = prediction[1] + 0.5 * noise_level * prediction[2]

    def measure(output):
        return measure_deviation(unet, {"prediction": output}, {"prediction": prediction})

    expected = measure(prediction + noise_level * simulated_noise)
    healthy = prediction + noise_level * engine_noise
    assert find_fault(measure(healthy), expected, 0.03, shapes) is None
    assert find_fault(measure(0.9 * healthy), expected, 0.03, shapes) is not None
    assert "another prompt" in find_fault(measure(healthy[[0, 1, 1]]), expected, 0.03, shapes)


@given(st.integers(0, 1000), st.sampled_from([Precision.FP16, Precision.BF16]))
def test_mantissa_rounding_equals_a_cast(seed, precision):
    values = 1 + 100 * torch.rand(64, generator=torch.Generator().manual_seed(seed))
    cast_error = values.to(precision.dtype).float() - values
    assert torch.equal((round_mantissa(values, precision) - values).abs(), cast_error.abs())
