"""Makes a stock FP32 module round as an engine should, which predicts the engine's error.

It shares no graph and no kernel with any backend. Weights are rounded to nearest, which is quick,
and loses about as much as an engine's compensated rounding.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bytefusion.calibration.levels import matrix_layers
from bytefusion.calibration.recipe import Recipe
from bytefusion.calibration.scales import LayerScales
from bytefusion.graphs import rounding
from bytefusion.graphs.lowering import Lowering
from bytefusion.graphs.operands import Operands
from bytefusion.graphs.quantize import Quantizer
from bytefusion.precision import Precision

_DROPPED_MANTISSA_BITS = {Precision.FP16: 13, Precision.BF16: 16}  # of FP32's 23


@contextmanager
def simulate_precision(
    model: nn.Module, float_precision: Precision, recipe: Recipe | None, lowering: Lowering
) -> Iterator[None]:
    """Within the context, `model` quantizes as `recipe` says and rounds to `float_precision`."""
    with ExitStack() as stack:

        def replace_forward(module: nn.Module, forward: Any) -> None:
            module.forward = partial(forward, module)
            stack.callback(delattr, module, "forward")

        quantized_names = recipe.layers if recipe else {}
        for name, layer in matrix_layers(model).items():
            if name not in quantized_names:
                replace_forward(layer, partial(_run_float_layer, float_precision))
        if recipe is not None:
            quantizer = Quantizer(recipe.precision, replace(lowering, unsigned_int8=False))
            for name, scales in recipe.layers.items():
                forward = partial(_run_quantized_layer, quantizer, scales)
                replace_forward(model.get_submodule(name), forward)
            for name, ranges in recipe.attentions.items():
                forward = partial(_run_quantized_attention, quantizer, ranges.qkv_amax.tolist())
                replace_forward(model.get_submodule(name), forward)
        for module in model.modules():
            hook = partial(_round_output, float_precision)
            stack.enter_context(module.register_forward_hook(hook))
        yield


def round_mantissa(values: Tensor, precision: Precision) -> Tensor:
    """Round FP32 `values` to the mantissa of `precision`. The range stays FP32's."""
    if precision is Precision.FP32:
        return values
    scaled: Tensor = values * (2 ** _DROPPED_MANTISSA_BITS[precision] + 1)  # Veltkamp's splitting
    return scaled - (scaled - values)


def _round_output(precision: Precision, _module: nn.Module, _inputs: object, output: Any) -> Any:
    if isinstance(output, Tensor) and output.dtype == torch.float32:
        return round_mantissa(output, precision)
    return output


def _quantize_activation(quantizer: Quantizer, values: Tensor, amax: float) -> Tensor:
    """Return `values` after quantizing and dequantizing them."""
    scale = quantizer.step(amax).item()
    if quantizer.precision is Precision.FP8:
        return rounding.to_fp8(values / scale).mul_(scale)
    return rounding.to_int8(values / scale).mul_(scale)


def _pad_inputs(layer: Any, inputs: Tensor) -> Tensor:
    if not isinstance(layer, nn.Conv2d):
        return inputs
    rows, columns = map(int, layer.padding)
    return F.pad(inputs, (columns, columns, rows, rows))


def _apply_layer(layer: Any, padded_inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if isinstance(layer, nn.Conv2d):
        return F.conv2d(padded_inputs, weight, bias, layer.stride)
    return F.linear(padded_inputs, weight, bias)


def _run_float_layer(precision: Precision, layer: Any, inputs: Tensor) -> Tensor:
    weight = round_mantissa(layer.weight, precision)
    inputs = _pad_inputs(layer, round_mantissa(inputs, precision))
    return _apply_layer(layer, inputs, weight, layer.bias)


def _run_quantized_layer(
    quantizer: Quantizer, scales: LayerScales, layer: Any, inputs: Tensor
) -> Tensor:
    weight = layer.weight
    channel_shape = (-1, *[1] * (weight.ndim - 2))  # broadcasts over the input and the weight
    smoothing, offset = quantizer.affine(scales)
    factors = weight.new_ones(1) if smoothing is None else smoothing.to(weight).view(channel_shape)
    offsets = weight.new_zeros(1) if offset is None else offset.to(weight).view(channel_shape)
    inputs = _pad_inputs(layer, inputs)  # engines quantize the padding too, and may clip it
    quantized_inputs = _quantize_activation(quantizer, inputs * factors + offsets, scales.amax)
    quantized_inputs = quantized_inputs.sub_(offsets).div_(factors)

    # Without `inputs`, the weights are rounded to nearest, which takes far less time.
    operands = quantizer.operands(Operands(weight, None), replace(scales, inputs=None, centre=None))
    assert operands.scale is not None
    row_scales = operands.scale.to(weight).view(-1, 1, *channel_shape[1:])
    quantized_weight = operands.weight.float().mul_(row_scales).mul_(factors)

    bias = layer.bias
    if scales.inputs is not None:  # the bias cancels the mean effect of the weights' rounding
        mean = scales.inputs.values.mean.to(weight).view(channel_shape)
        correction = ((weight - quantized_weight) * mean).flatten(1).sum(1)
        bias = correction if bias is None else bias + correction
    return _apply_layer(layer, quantized_inputs, quantized_weight, bias)


def _run_quantized_attention(
    quantizer: Quantizer,
    qkv_amax: list[float],
    attention: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    **_options: object,
) -> Tensor:
    context = hidden_states if encoder_hidden_states is None else encoder_hidden_states
    projections = attention.to_q(hidden_states), attention.to_k(context), attention.to_v(context)
    queries, keys, values = (
        attention.head_to_batch_dim(_quantize_activation(quantizer, projection, amax))
        for projection, amax in zip(projections, qkv_amax, strict=True)
    )
    head_outputs = []
    # One head at a time, as the scores of all heads can take gigabytes.
    for query, key, value in zip(queries, keys, values, strict=True):
        probabilities = (attention.scale * query @ key.T).softmax(-1)
        head_outputs.append(_quantize_activation(quantizer, probabilities, 1.0) @ value)
    output: Tensor = attention.to_out[0](attention.batch_to_head_dim(torch.stack(head_outputs)))
    return output
