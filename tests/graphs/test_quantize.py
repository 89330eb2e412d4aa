"""What our quantizers do beyond ModelOpt's: centring, compensated rounding, bias correction."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from bytefusion.calibration.recipe import Recipe
from bytefusion.calibration.scales import LayerScales, choose_scales
from bytefusion.engines.devices import CPU, cpu_lacks_vnni
from bytefusion.engines.onnxruntime import open_session
from bytefusion.graphs import rounding
from bytefusion.graphs.layers import Layers
from bytefusion.graphs.lowering import Lowering
from bytefusion.graphs.operands import Operands
from bytefusion.graphs.writer import GraphWriter
from bytefusion.models.components import Component
from bytefusion.models.part import Part
from bytefusion.models.weights import Weights
from bytefusion.precision import Precision
from oracle import relative_error
from synthetic import statistics_of


def correlated(rows, channels, rank=4):
    return torch.randn(rows, rank) @ torch.randn(rank, channels) + 0.2 * torch.randn(rows, channels)


def run_quantized(conv, scales, x, folder, **lowered):
    root, axes = nn.ModuleDict({"conv": conv}), ("batch", "channels", "height", "width")
    save_file(root.state_dict(), folder / "weights.safetensors")
    recipe = Recipe(Precision.INT8, 1, {"conv": scales}, {}, {})
    with (folder / "model.onnx.data").open("wb") as data:
        graph, lowering = GraphWriter(data), Lowering(Precision.FP32, **lowered)
        y = Layers(
            graph, root, Weights(Part({}, (folder / "weights.safetensors",))), lowering, recipe
        ).conv(conv, "x")
    component = Component("conv", "", "", None, {"x": axes}, {"y": ("n", "c", "h", "w")})
    (folder / "model.onnx").write_bytes(graph.finish(component, [y], 20).SerializeToString())
    session = open_session(folder / "model.onnx", CPU, {})
    return torch.from_numpy(session.run(["y"], {"x": x.numpy()})[0])


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("stride", [1, 2])
@torch.no_grad()
def test_our_scales_halve_a_convolutions_error_up_to_its_edges(tmp_path, stride, paired):
    torch.manual_seed(0)
    rows = F.silu(correlated(4 * 6 * 6, 32)) * torch.logspace(-1, 1, 32)
    x = rows.view(4, 6, 6, 32).permute(0, 3, 1, 2).contiguous()
    conv = nn.Conv2d(32, 16, 3, stride, padding=1)
    conv.weight /= torch.logspace(-0.5, 0.5, 32)[:, None, None]
    seen = statistics_of(rows, conv.weight.abs().amax((0, 2, 3)))
    ours, plain = (
        run_quantized(conv, scales, x, tmp_path, paired_int8=paired)
        for scales in (choose_scales([seen], Precision.INT8)[0], LayerScales(x.abs().max().item()))
    )
    for part in (..., (..., 0, 0)):
        expected = conv(x)[part]
        assert relative_error(ours[part], expected) < 0.5 * relative_error(plain[part], expected)


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (1, 1)])
@pytest.mark.parametrize("centred", [False, True])
@torch.no_grad()
def test_each_lowering_computes_what_plain_q_dq_does(tmp_path, size, stride, centred):
    torch.manual_seed(0)
    rows, conv = F.silu(correlated(2 * 7 * 10, 8)), nn.Conv2d(8, 5, size, stride, size // 2)
    x = rows.view(2, 7, 10, 8).permute(0, 3, 1, 2).contiguous()
    seen = statistics_of(rows, conv.weight.abs().amax((0, 2, 3)))
    scales = choose_scales([seen], Precision.INT8)[0] if centred else LayerScales(2.0)
    paired = {"paired_int8": cpu_lacks_vnni()}  # as the back ends ask
    plain = run_quantized(conv, scales, x, tmp_path, **paired)
    for flags in (["unsigned_int8"], ["unsigned_int8", "integer_operators"], ["bare_products"]):
        lowered = run_quantized(conv, scales, x, tmp_path, **dict.fromkeys(flags, True), **paired)
        assert relative_error(lowered, plain) < 1e-4


@given(st.integers(1, 6), st.integers(1, 6), st.integers(0, 99))
def test_four_small_kernels_equal_doubling_and_one_large(height, width, seed):
    torch.manual_seed(seed)
    x, floats = torch.randn(2, 3, height, width), Operands(torch.randn(5, 3, 3, 3), torch.randn(5))
    expected = F.conv2d(F.interpolate(x, scale_factor=2), floats.weight, floats.bias, padding=1)
    small = floats.before_doubling()
    phases = F.conv2d(x, small.weight, small.bias, padding=1).unflatten(1, (4, 5))
    actual = F.pixel_shuffle(phases.transpose(1, 2).flatten(1, 2), 2)[..., 1:-1, 1:-1]
    assert relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("rounder", [rounding.to_int8, rounding.to_fp8])
@pytest.mark.parametrize("sample", [32, 512])
def test_compensated_rounding_lowers_the_error_on_other_inputs(rounder, sample):
    torch.manual_seed(0)
    weights, inputs = 30 * torch.randn(50, 128, 1), correlated(2000, 128)
    rounded = rounding.compensated(rounder, inputs[:sample], inputs.var(0))(weights)
    ours, plain = ((w - weights)[..., 0] @ inputs[1000:].T for w in (rounded, rounder(weights)))
    assert ours.norm() < 0.6 * plain.norm()


@given(st.integers(1, 70), st.sampled_from([1, 9]), st.integers(1, 90), st.integers(0, 99))
def test_paired_weights_are_whole_and_never_overflow_16_bits(channels, taps, rows, seed):
    torch.manual_seed(seed)
    weights, inputs = (
        (127 * torch.randn(5, channels, taps)).clamp(-127, 127),
        correlated(rows, channels),
    )
    variance = inputs.square().mean(0)
    rounded = rounding.compensated(rounding.to_paired_int8, inputs, variance)(weights)
    assert rounded.equal(rounded.round().clamp(-127, 127))
    assert (255 * rounding.pair_sums(rounded).abs() < 2**15).all()
