"""A recipe gives each layer its scales, or its reason for staying in float."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from bytefusion.calibration.headroom import add_headroom
from bytefusion.calibration.levels import attention_obstacle, level_of
from bytefusion.calibration.scales import LayerScales, choose_scales, plain_scales, pooled_scales
from bytefusion.calibration.statistics import AttentionRange, Statistics
from bytefusion.groups import grouped
from bytefusion.models.components import Shapes
from bytefusion.precision import Precision
from bytefusion.recipe_file import RecipeFile

SENSITIVE = "sensitive"
ABOVE_LEVEL = "quantized from level"
UNBOUNDED_INPUT = "reads the prompt embedding, whose range calibration cannot bound"
PROMPT_READERS = (".attn2.to_k", ".attn2.to_v")
FLOAT_BUDGET = 0.06  # of the quantized layers' arithmetic
_WORTH_FLOAT = 2  # a layer's share of the error, over its share of the arithmetic


@dataclass(frozen=True)
class Sensitivity:
    """A layer's shares, among the layers that the level and the recipe file ask for."""

    error: float
    arithmetic: float


@dataclass(frozen=True)
class Recipe:
    precision: Precision
    level: float
    layers: Mapping[str, LayerScales]
    attentions: Mapping[str, AttentionRange]
    float_layers: Mapping[str, str]  # the reason for each
    sensitivity: Mapping[str, Sensitivity] = field(default_factory=dict)

    def at(self, shapes: Shapes, max_tokens: int | None = None) -> Recipe:
        """This recipe with the attention rule applied for an engine of these shapes."""
        obstacles, layers = {}, dict(self.layers)
        for name, attention in self.attentions.items():
            step = 1 << attention.halvings
            queries = -(-shapes.height // step) * -(-shapes.width // step)
            tokens = max(queries, shapes.tokens) if name.endswith("attn2") else queries
            if why := attention_obstacle(self.precision, attention.head_size, tokens, max_tokens):
                obstacles[name] = why
            # TensorRT fuses 8-bit attention only if its output goes straight into a quantizer.
            elif (output := layers.get(f"{name}.to_out.0")) and output.inputs:
                layers[f"{name}.to_out.0"] = plain_scales(output.inputs)
            else:
                obstacles[name] = "its output projection is float"
        kept = {name: seen for name, seen in self.attentions.items() if name not in obstacles}
        floats = {**self.float_layers, **obstacles}
        return replace(self, layers=layers, attentions=kept, float_layers=floats)

    def without_attention(self, reason: str) -> Recipe:
        floats = {**self.float_layers, **dict.fromkeys(self.attentions, reason)}
        return replace(self, attentions={}, float_layers=floats)

    def with_pooled_prompts(self) -> Recipe:
        """With one quantizer for the prompt in each transformer, so that its products can merge."""
        layers = dict(self.layers)
        readers = (name for name in layers if name.endswith(PROMPT_READERS))
        for names in by_transformer(readers).values():
            layers |= dict.fromkeys(names, pooled_scales([layers[name] for name in names]))
        return replace(self, layers=layers)

    def digest(self) -> str:
        digest = hashlib.sha256(self.precision.encode())
        for name, layer in self.layers.items():
            digest.update(f"{name} {layer.amax}".encode())
            # The mean stands for the sample too, which only the same calibration gives.
            mean = layer.inputs.values.mean if layer.inputs else None
            for part in (layer.smoothing, layer.centre, mean):
                digest.update(b"none" if part is None else part.numpy().tobytes())
        for name, attention in self.attentions.items():
            digest.update(f"{name} {attention.qkv_amax.tolist()}".encode())
        return digest.hexdigest()


def plan(
    statistics: Statistics, precision: Precision, level: float, edits: RecipeFile | None = None
) -> Recipe:
    observed = statistics
    statistics = add_headroom(observed, precision)
    names = [*statistics.layers, *statistics.attentions]
    overrides = edits.overrides([name for name in names if level_of(name)]) if edits else {}
    floats = {}
    for name in names:
        if name in overrides:
            if not overrides[name]:
                floats[name] = "float in the recipe file"
        elif (needed := level_of(name)) is None:
            floats[name] = "float at every level"
        elif needed > level:
            floats[name] = f"{ABOVE_LEVEL} {needed:g}"
        elif name.endswith(PROMPT_READERS):  # these run once per prompt, so float costs no time
            floats[name] = UNBOUNDED_INPUT
    readers: dict[str, list[str]] = {}
    for name in statistics.layers:
        if name not in floats:
            readers.setdefault(_input_of(name), []).append(name)
    layers: dict[str, LayerScales] = {}
    errors: dict[str, float] = {}
    for group in readers.values():
        scales, expected = choose_scales([statistics.layers[name] for name in group], precision)
        layers |= dict.fromkeys(group, scales)
        errors |= zip(group, expected, strict=True)

    error, products = sum(errors.values()) or 1, sum(statistics.layers[n].products for n in layers)
    sensitivity = {
        name: Sensitivity(errors[name] / error, statistics.layers[name].products / products)
        for name in layers
    }
    attentions = {n: seen for n, seen in statistics.attentions.items() if n not in floats}
    if edits is None or edits.keep_sensitive:
        pinned = overrides.keys() | {f"{name}.to_out.0" for name in attentions}
        free = [group for group in readers.values() if pinned.isdisjoint(group)]
        if all(overrides.values()):
            sensitive = _too_sensitive(free, sensitivity)
        else:  # float overrides must not shrink the budget, and so quantize a sensitive layer
            reasons = plan(observed, precision, level).float_layers
            sensitive = [n for group in free for n in group if reasons.get(n) == SENSITIVE]
        for name in sensitive:
            floats[name] = SENSITIVE
            del layers[name]
    return Recipe(precision, level, layers, attentions, floats, sensitivity)


def by_transformer(names: Iterable[str]) -> dict[str, list[str]]:
    return grouped(names, lambda name: name.partition(".transformer_blocks.")[0])


def _too_sensitive(groups: list[list[str]], shares: Mapping[str, Sensitivity]) -> list[str]:
    """Those with the most error for their arithmetic, while the budget lasts."""

    def cost(group: list[str]) -> float:
        return sum(shares[name].arithmetic for name in group)

    def worth(group: list[str]) -> float:
        return sum(shares[name].error for name in group) / cost(group)

    chosen: list[str] = []
    for group in sorted(groups, key=worth, reverse=True):
        if worth(group) >= _WORTH_FLOAT and cost(chosen + group) <= FLOAT_BUDGET:
            chosen += group
    return chosen


def _input_of(name: str) -> str:
    parent, _, leaf = name.rpartition(".")
    shared = ("to_k", "to_v") if parent.endswith("attn2") else ("to_q", "to_k", "to_v")
    return parent if leaf in shared else name
