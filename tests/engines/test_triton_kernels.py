"""`TritonOps` against `TorchOps`: on a GPU, and on the CPU in Triton's interpreter.

No size here is a multiple of a tile.
"""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from bytefusion.engines.devices import CPU
from bytefusion.engines.pytorch.kernels.gpu import get_gpu_spec
from bytefusion.engines.pytorch.layers import GroupNorm, InputQuantizer, Layer, LayerNorm
from bytefusion.engines.pytorch.network import Network
from bytefusion.engines.pytorch.ops import TorchOps
from bytefusion.engines.pytorch.weights import FILE
from bytefusion.graphs.parts import PROMPT
from bytefusion.models.components import Shapes
from bytefusion.models.modules import TorchModule
from bytefusion.pipelines.checks import reference_of
from bytefusion.pipelines.stages import Stages
from bytefusion.settings import BuildSettings
from full_size_network import GPUS
from oracle import relative_error

pytest.importorskip("triton")
from bytefusion.engines.pytorch.kernels.ops import TritonOps
from triton_interpreter import patch_interpreter

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = CPU if IS_INTERPRETED else torch.device("cuda:0")
FP8 = torch.float8_e4m3fn
EIGHT_BIT_DTYPES = pytest.mark.parametrize("dtype", [torch.int8, FP8], ids=["int8", "fp8"])
ALL_DTYPES = pytest.mark.parametrize(
    "dtype", [torch.int8, FP8, torch.half], ids=["int8", "fp8", "fp16"]
)
KERNEL_SETS = pytest.mark.parametrize("ops", ["tma", "pointer"], indirect=True)
# A value near a rounding boundary may land on either side, so 8-bit outputs differ more.
TOLERANCES = {torch.half: 0.003, torch.bfloat16: 0.006, torch.int8: 0.01, FP8: 0.02}


def pytest_generate_tests(metafunc):
    if "ops" in metafunc.fixturenames:
        mode = "interpreter" if IS_INTERPRETED else pytest.param("gpu", marks=pytest.mark.gpu)
        metafunc.parametrize("mode", [mode])


@pytest.fixture
def ops(request, mode, monkeypatch):
    torch.manual_seed(0)
    if mode == "interpreter":
        patch_interpreter(monkeypatch)
        gpu = replace(GPUS["sm90"], sm_count=2)
    else:
        gpu = get_gpu_spec(DEVICE)
        required = 89 if request.node.callspec.params.get("dtype") is FP8 else 80
        if gpu.capability < required:
            pytest.skip(f"needs sm{required}")
    if getattr(request, "param", "tma") == "pointer":
        gpu = replace(gpu, shared_memory_bytes=GPUS["sm120"].shared_memory_bytes)
    return TritonOps(gpu)


@pytest.mark.skipif(IS_INTERPRETED, reason="this is the subprocess")
def test_kernels_pass_in_the_interpreter(shared_cache, tmp_path):
    # In a subprocess, because Triton selects its interpreter when it is imported.
    environment = os.environ | {"TRITON_INTERPRET": "1", "TEST_CACHE_DIRECTORY": str(shared_cache)}
    command = [sys.executable, "-m", "pytest", __file__, "-q", f"--basetemp={tmp_path}"]
    subprocess.run(command, env=environment, check=True)


def create_quantizer(channel_count, dtype, padding=0):
    if dtype.itemsize > 1:
        return None
    factor = 10 + 20 * torch.rand(channel_count)
    return InputQuantizer(factor, (3 * torch.randn(channel_count)).round(), dtype, padding)


def create_layer(shape, dtype, stride=1):
    """`shape` is (outputs, channels), or (outputs, rows, columns, channels) in 8 bits."""
    bias = torch.randn(shape[0]).half()
    deviation = torch.Size(shape[1:]).numel() ** -0.5
    if dtype.itemsize > 1:
        return Layer(["layer"], (deviation * torch.randn(shape)).half(), bias, torch.half)
    weight = (30 * torch.randn(shape)).clamp(-127, 127).to(dtype)
    scale = torch.ones(shape[0]) if dtype is FP8 else 0.5 + torch.rand(shape[0])
    padding = int(len(shape) == 4)
    quantizer = create_quantizer(shape[-1], dtype, padding)
    scale *= deviation / 600
    return Layer(["layer"], weight, bias, torch.half, stride, padding, scale, quantizer)


def create_input(layer, *shape):
    return TorchOps().quantize(torch.randn(shape).half(), layer.quantizer)


def move_to_device(value):
    if isinstance(value, Layer):
        fields = ("weight", "bias", "scale", "quantizer")
        return replace(value, **{name: move_to_device(getattr(value, name)) for name in fields})
    if isinstance(value, tuple):
        return type(value)(*map(move_to_device, value))
    return value.to(DEVICE) if isinstance(value, torch.Tensor) else value


def assert_matches_portable(ops, operation, *arguments, **options):
    expected = getattr(TorchOps(), operation)(*arguments, **options)
    options = {name: move_to_device(value) for name, value in options.items()}
    actual = getattr(ops, operation)(*map(move_to_device, arguments), **options)
    if isinstance(expected, torch.Tensor):
        actual, expected = [actual], [expected]
    for actual_output, expected_output in zip(actual, expected, strict=True):
        assert actual_output.shape == expected_output.shape
        assert actual_output.dtype == expected_output.dtype
        error = relative_error(actual_output.cpu().float(), expected_output.float())
        assert error < TOLERANCES[expected_output.dtype]


@KERNEL_SETS
@EIGHT_BIT_DTYPES
@pytest.mark.parametrize(
    ("input_shape", "weight_shape", "stride"),
    [
        pytest.param((2, 77, 320), (336, 320), 1, id="linear"),
        pytest.param((1, 5, 24), (40, 24), 1, id="unaligned"),
        pytest.param((3, 13, 7, 80), (144, 3, 3, 80), 1, id="convolution"),
        pytest.param((1, 1, 1, 32), (32, 3, 3, 32), 1, id="one pixel"),
        pytest.param((2, 17, 16, 96), (96, 3, 3, 96), 2, id="strided"),
        pytest.param((2, 9, 5, 64), (256, 2, 2, 64), 1, id="subpixel"),
    ],
)
def test_gemm(ops, dtype, input_shape, weight_shape, stride):
    layer = create_layer(weight_shape, dtype, stride)
    x = create_input(layer, *input_shape)
    assert_matches_portable(ops, "gemm", layer, x)
    residual = torch.randn_like(TorchOps().gemm(layer, x))
    assert_matches_portable(ops, "gemm", layer, x, residual)


@KERNEL_SETS
@ALL_DTYPES
def test_geglu(ops, dtype):
    layer = create_layer((2 * 176, 160), dtype)
    x = create_input(layer, 2, 150, 160)
    for quantizer in (None, create_quantizer(176, dtype if layer.quantizer else torch.int8)):
        assert_matches_portable(ops, "gemm_geglu", layer, x, quantizer)


@ALL_DTYPES
@pytest.mark.parametrize("channel_count", [64, 200])
def test_layer_norm(ops, dtype, channel_count):
    x, update = torch.randn(2, 2, 13, channel_count).half()
    norm = LayerNorm(20 * torch.randn(channel_count), torch.randn(channel_count), 1e-5, dtype)
    assert_matches_portable(ops, "layer_norm", x + 5, update, norm)
    assert_matches_portable(ops, "layer_norm", x, None, norm)


@ALL_DTYPES
def test_group_norm(ops, dtype):
    x, skip = torch.randn(2, 9, 11, 80).half(), 2 * torch.randn(2, 9, 11, 16).half() + 1
    norm = GroupNorm(torch.randn(96), torch.randn(96), 1e-5, 4)
    quantizer = create_quantizer(96, dtype, padding=1)
    assert_matches_portable(ops, "group_norm", x, norm, quantizer, silu=True, skip=skip)
    x = torch.cat([x, skip], 3)
    for shift in (torch.randn(2, 200).half()[:, 8:104], torch.randn(1, 96).half()):
        assert_matches_portable(ops, "group_norm", x, norm, quantizer, silu=False, shift=shift)


def test_group_norm_is_accurate_far_from_zero(ops):
    x = torch.randn(1, 50, 45, 12) + 300
    norm = GroupNorm(torch.randn(12), torch.randn(12), 1e-5, 3)
    expected = F.group_norm(x.double().movedim(3, 1), 3, norm.weight.double(), norm.bias.double())
    _, actual = ops.group_norm(x.to(DEVICE), move_to_device(norm), silu=False)
    assert relative_error(actual.cpu().movedim(3, 1), expected) < 1e-3


@ALL_DTYPES
def test_add(ops, dtype):
    x, other = torch.randn(2, 2, 5, 15, 72).half()
    bias = torch.randn(72).half()
    assert_matches_portable(ops, "add", x, other, bias, create_quantizer(72, dtype))


def test_interleave(ops):
    x, bias = torch.randn(2, 6, 8, 4 * 72).half(), torch.randn(72).half().repeat(4)
    assert_matches_portable(ops, "interleave", x, bias)


@EIGHT_BIT_DTYPES
def test_quantize_saturates(ops, dtype):
    quantizer = InputQuantizer(torch.ones(4), torch.zeros(4), dtype, 0)
    x = torch.tensor([[[-1e4, -2.6, 2.6, 1e4]]])
    expected = [-128, -3, 3, 127] if dtype is torch.int8 else [-448, -2.5, 2.5, 448]
    assert TorchOps().quantize(x, quantizer).float().flatten().tolist() == expected
    actual = ops.quantize(x.to(DEVICE), move_to_device(quantizer))
    assert actual.float().flatten().tolist() == expected


@pytest.mark.parametrize(
    ("qkv_dtype", "score_offset"),
    [(torch.half, 0), (torch.bfloat16, 0), (torch.bfloat16, 200), (torch.bfloat16, -200)],
    ids=["fp16", "bf16", "bf16 overflow", "bf16 underflow"],
)
@pytest.mark.parametrize("token_count", [150, 256])
def test_attention(ops, qkv_dtype, score_offset, token_count):
    """`score_offset` is added to one query's scores, which must not change its softmax."""
    qkv = torch.randn(2, token_count, 3 * 128)
    q, k, _ = qkv.chunk(3, -1)
    k[..., 0], q[..., 0] = 8, 0
    q[1, 70, 0] = score_offset
    qkv = qkv.to(qkv_dtype)
    out = replace(create_layer((128, 128), torch.half), output_dtype=qkv_dtype)
    expected = TorchOps().attention(*qkv.float().chunk(3, -1), 2, out)
    actual = ops.attention(*qkv.to(DEVICE).chunk(3, -1), 2, move_to_device(out)).cpu().float()
    assert relative_error(actual, expected) < TOLERANCES[qkv_dtype]
    assert relative_error(actual[1, 70], expected[1, 70]) < 2 * TOLERANCES[qkv_dtype]


@EIGHT_BIT_DTYPES
@pytest.mark.parametrize("key_count", [77, 154])
def test_cross_attention(ops, dtype, key_count):
    query, out = create_layer((192, 192), dtype), create_layer((192, 192), dtype)
    x = create_input(query, 2, 130, 192)
    k, v = torch.randn(2, key_count, 2 * 192).half().chunk(2, -1)
    assert_matches_portable(ops, "project_and_attend", query, x, k, v, 3, out)


@pytest.mark.parametrize(
    ("ops", "name", "dtype", "options"),
    [
        ("tma", "unet", FP8, {"precision": "fp8"}),
        ("tma", "unet", torch.int8, {"precision": "int8", "quant_level": 2.5}),
        ("pointer", "unet", torch.int8, {"precision": "int8", "quant_level": 3}),
        ("tma", "vae_decoder", torch.int8, {"vae_precision": "int8"}),
        ("tma", "vae_decoder", torch.half, {}),
    ],
    ids=["fp8 unet", "int8 unet", "int8 unet without tma", "int8 decoder", "fp16 decoder"],
    indirect=["ops"],
)
def test_demo_network_is_as_accurate_as_the_portable_one(ops, name, dtype, options):
    cache = os.environ.get("TEST_CACHE_DIRECTORY")
    settings = BuildSettings(
        backend="torch", device=str(DEVICE), float_precision="fp16", cache_dir=cache, **options
    )
    stages = Stages("demo", settings)
    component = stages.fitted(name)
    shapes = Shapes(2, 7, 10) if name == "unet" else Shapes(1, 5, 3)
    file = stages.engine(name, shapes).folder / FILE
    quantized = load_file(file) if dtype.itemsize == 1 else {}
    reference = reference_of(stages, name, shapes)
    inputs = {key: torch.cat([reference[key][:1]] * shapes.batch) for key in component.inputs}
    if name == "unet":
        inputs["sample"].normal_()
        inputs[PROMPT][0] = 0
    (expected,) = TorchModule(stages.components[name], torch.float32, CPU)(inputs).values()

    portable = Network(component, quantized, torch.half, CPU, TorchOps())
    network = Network(component, quantized, torch.half, DEVICE, ops)
    if name == "unet":
        portable.project_prompt(inputs)
        network.project_prompt(inputs)
        (actual,) = network.run_halves(inputs, is_zero_negative=True).values()
    else:
        (actual,) = network.run(inputs).values()
    (portable_output,) = portable.run(inputs).values()
    assert relative_error(actual.cpu(), expected) < 1.3 * relative_error(portable_output, expected)
