"""Moves an attention's scales into its weights, so that nothing stands between its kernels.

Each move is exact. A channel of Q may be multiplied by what the same channel of K is divided by,
and the softmax's own scale goes the same way. What is done to a channel of V, a factor or an
offset, is done to that channel of the result, as each query's shares add up to one.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bytefusion.calibration.scales import LayerScales, uncentred
from bytefusion.graphs.operands import Projection
from bytefusion.graphs.quantize import Quantizer

PROMPT_AMAX = 1.0  # of the K and V of every 8-bit cross-attention, so that they share a quantizer
_QUIETEST = 2**-10  # of the loudest row. One below it is raised no further, as FP16 must hold it


@dataclass(frozen=True)
class Folded:
    projections: dict[str, Projection]  # q, k, v and o
    amax: float | None = None  # of those named in `bare`, if the attention is in 8 bits


def fold(
    plain: Mapping[str, Projection], quantizer: Quantizer, bare: str, qkv_amax: Tensor | None
) -> Folded:
    """From float weights to 8-bit ones, where `o` reads the attention's result as it comes.

    Those named in `bare` read one tensor. In 8 bits they get one scale between them and no bias.
    """
    group = {name: scales for name in bare if (scales := plain[name].scales)}
    shared = next(map(uncentred, group.values()), None)
    peaks = {n: quantizer.peaks(plain[n].operands.weight, shared) for n in group} if shared else {}
    output, ones = plain["o"].scales, torch.ones(len(plain["v"].operands.weight))
    if output and "v" in bare:  # only a bias of V could centre it
        output = uncentred(output)
    smoothing = ones if output is None or output.smoothing is None else output.smoothing

    if qkv_amax is None:
        amax, (of_q, of_v) = None, _levelling(peaks, ones, smoothing if output else None)
    else:
        assert output and output.smoothing is None, "Recipe.at leaves it a plain quantizer"
        q, k, v = qkv_amax.clamp(min=2**-14).tolist()
        kv_amax = (q * k) ** 0.5 if "k" in bare else PROMPT_AMAX
        amax, of_q, of_v = q * k / kv_amax, ones * k / kv_amax, ones * kv_amax / v

    last, offset = plain["o"].operands, None
    if output:
        gain = (of_v / smoothing).mean().item()
        output = replace(output, amax=output.amax * gain, smoothing=of_v)
        rounded, offset = quantizer.affine(output)
        of_v = of_v if rounded is None else rounded.float()
        done = {"o": Projection(quantizer.operands(last, output), LayerScales(output.amax))}
    else:
        done = {"o": Projection(replace(last, weight=last.weight / of_v), None)}

    moves = {"q": (of_q, None), "k": (1 / of_q, None), "v": (of_v, offset)}
    moved = {name: plain[name].operands.scaled(*move) for name, move in moves.items()}
    if shared:
        together = quantizer.bare_operands([moved.pop(name) for name in group], shared)
        done |= {name: Projection(x, shared) for name, x in zip(group, together, strict=True)}
    for name, floats in moved.items():
        own = plain[name].scales
        done[name] = Projection(quantizer.operands(floats, own) if own else floats, own)
    return Folded(done, amax)


def _levelling(
    peaks: Mapping[str, Tensor], ones: Tensor, smoothing: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Factors for Q and V that bring the rows which share a scale to one height.

    V's keep the proportions of `smoothing`, which the output projection's quantizer needs.
    """
    floor = max([2**-24, *(_QUIETEST * peak.max().item() for peak in peaks.values())])
    q, k, v = (peaks[name].clamp(min=floor) if name in peaks else None for name in "qkv")
    if q is not None and k is not None:
        of_q, height = (k / q).sqrt(), (q * k).sqrt().max()
    elif q is not None:
        of_q, height = q.median() / q, q.median()
    elif k is not None:
        of_q, height = k / k.median(), k.median()
    else:
        of_q, height = ones, (ones if v is None else v).median()
    if v is None:
        return of_q, ones if smoothing is None else smoothing
    return of_q, height / v if smoothing is None else smoothing * height / (smoothing * v).max()
