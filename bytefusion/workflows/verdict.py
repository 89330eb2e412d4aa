"""Why an engine is slow, in plain words, with the command that fixes it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median, mode

from bytefusion.calibration.levels import INT8_FUSED_TOKENS
from bytefusion.engines import registry
from bytefusion.engines.kernels import MUCH
from bytefusion.groups import grouped
from bytefusion.precision import Precision
from bytefusion.reports.layers import ATTENTION, LAYER_KINDS, Compiled, Finding, Layer
from bytefusion.reports.profile import OTHER, QUANTIZE, REFORMAT, KernelTime, Timing
from bytefusion.workflows.census import Census
from bytefusion.workflows.commands import Commands

# Shares of all the kernels' time.
_LONG_ATTENTION = 0.25
_OVERHEAD_ALONE = 0.5  # with no float engine to hold it against
_OUTLIER = 0.15
_OUTLIER_RATE = 10  # times the median cost of a multiplication, or of a value
_LONG_FIRST_CALL_MS = 1000
_SLOWER = 1.05
_SIDES = ("height", "width")


def faults_as_compiled(
    own: Compiled, commands: Commands, timing: Timing | None = None
) -> Iterator[Finding]:
    """Those that the kernels show. With `timing`, their time counts beside their arithmetic."""
    title = timing.title if timing else own.label

    def weighed(layers: Sequence[Layer]) -> tuple[float, str]:
        share, text = own.share(layers), f"{own.share(layers):.0%} of its arithmetic"
        if timing is None:
            return share, text
        time = timing.share(layers)
        return max(share, time), f"{text} and {time:.0%} of its time"

    fallen = [layer for layer in own.layers if layer.compiled not in (None, layer.asked)]
    explained: set[Layer] = set()
    for asked, layers in grouped(fallen, lambda layer: layer.asked).items():
        matrices = [layer for layer in layers if not layer.attention]
        if matrices and weighed(matrices)[0] >= MUCH:
            explained.update(layers)
            got = " or ".join(sorted({layer.precisions[1] for layer in layers}))
            text = (
                f"{title}: {len(layers)} {asked.name} layers run in {got}, with "
                f"{weighed(layers)[1]}: {mode(layer.reason for layer in matrices)}."
            )
            yield Finding("fallback", text, *_instead_of(asked, own, commands))

    if (slow := [layer for layer in own.layers if layer.reference]) and weighed(slow)[0] >= MUCH:
        text = (
            f"{title}: {len(slow)} layers, such as {slow[0].name}, run on slow reference kernels, "
            f"with {weighed(slow)[1]}."
        )
        yield Finding("reference", text, *_instead_of(own.precision, own, commands))

    lost = {
        layer: attention.tokens
        for layer in own.layers
        if (attention := layer.attention) and layer.asked.quantized and layer not in explained
        if layer.compiled and not (attention.fused and layer.compiled is layer.asked)
    }
    if lengths := sorted(set(lost.values())):
        text = (
            f"{title}: {len(lost)} attentions of {' or '.join(map(str, lengths))} tokens are not "
            f"fused in {own.precision.name}, with {weighed(list(lost))[1]}. Quantizing them only "
            "adds work."
        )
        past_limit = own.precision is Precision.INT8 and lengths[0] > INT8_FUSED_TOKENS
        fix = commands.run(mha_max_seq_len=None if past_limit else 0)
        yield Finding("attention", text, "Leave them in float", fix)


def faults_as_timed(
    timing: Timing, floats: Timing | None, census: Census, commands: Commands
) -> Iterator[Finding]:
    """`floats` is the same component in float, if `timing` is of an 8-bit one."""
    own, title, total = timing.compiled, timing.title, timing.ms()
    faults = list(faults_as_compiled(own, commands, timing))
    remedy, stages = _instead_of(own.precision, own, commands), commands.stages
    if stages.span(own.name, stages.shapes(own.name, commands.image)).dynamic:
        remedy = "Build a static one, which is then used for this size", commands.line("build")
        text = f"{title}: this engine takes a range of shapes, which can make it much slower."
        faults.append(Finding("dynamic", text, *remedy))
    # Noise only ever adds time, so its fastest call is held against float's usual one.
    if floats and min(timing.calls_ms) > _SLOWER * floats.call_ms:
        text = (
            f"{title} is slower than {floats.configuration}: {timing.call_ms:,.1f} ms a call "
            f"against {floats.call_ms:,.1f}."
        )
        yield Finding("slower", text, *((faults[0].action, faults[0].fix) if faults else remedy))
    yield from faults
    if overhead := _overhead(timing, floats):
        yield Finding("overhead", overhead, *remedy)

    unfused = [x for x in own.layers if x.attention and not x.attention.fused and x.compiled]
    share = timing.share(unfused)
    if share > _LONG_ATTENTION and not faults:
        text = (
            f"{title}: {len(unfused)} attentions are not fused, and take {share:.0%} of its time."
        )
        smaller = "Their cost grows with the square of the pixels, so draw a smaller image"
        half = {side: max(getattr(commands.image, side) // 16, 1) * 8 for side in _SIDES}
        yield Finding(
            "attention", text, *(_other_back_end(commands) or (smaller, commands.run(**half)))
        )

    for name, kernels, excess in _outliers(timing, census):
        code = " (a reference kernel)" if any(kernel.reference for kernel in kernels) else ""
        text = (
            f"{title}: {name}{code} takes {sum(k.ms for k in kernels) / total:.0%} of the time, "
            f"{excess:,.0f} times what its arithmetic would suggest."
        )
        yield Finding("outlier", text, *remedy)

    if timing.first_call_ms > max(3 * timing.call_ms, timing.call_ms + _LONG_FIRST_CALL_MS):
        text = (
            f"{title}: the first call takes {timing.first_call_ms / 1000:,.1f} s, and later ones "
            f"{timing.call_ms:,.1f} ms. Its kernels are compiled or its weights prepared then, in "
            "each process and for each size."
        )
        action = "Draw many images in one run, to pay for that once"
        yield Finding("first_call", text, action, commands.run(batch_count=8))


def _overhead(timing: Timing, floats: Timing | None) -> str | None:
    """Every 8-bit engine has some. It is a fault once it takes more than the 8 bits give."""
    overhead, total = timing.ms(QUANTIZE, REFORMAT), timing.ms()
    text = (
        f"{timing.title} spends {timing.ms(QUANTIZE) / total:.0%} of its time on Q/DQ and "
        f"{timing.ms(REFORMAT) / total:.0%} on reformatting."
    )
    if floats is None:
        return text if overhead > _OVERHEAD_ALONE * total else None
    extra = overhead - floats.ms(QUANTIZE, REFORMAT)
    saved = max(floats.ms(*LAYER_KINDS) - timing.ms(*LAYER_KINDS), 0)
    if extra < max(saved, MUCH * total) or timing.call_ms < _SLOWER * floats.call_ms:
        return None
    gain = f"only {saved:,.1f} ms" if saved else "nothing"
    return f"{text} That is {extra:,.1f} ms more than in float, while its layers save {gain}."


def _outliers(timing: Timing, census: Census) -> Iterator[tuple[str, list[KernelTime], float]]:
    """Layers that are slow for their multiplications, and other operators for their values."""

    def products(module: str) -> int:
        return census.layers[module].products

    def values(module: str) -> int:
        return census.outputs[module].numel() if module in census.outputs else 0

    layers = [k for k in timing.kernels if k.kind in LAYER_KINDS and k.kind != ATTENTION]
    others = [k for k in timing.kernels if k.kind == OTHER]
    for groups, work in (
        (grouped(layers, lambda kernel: next(iter(kernel.modules))), products),
        (grouped(others, lambda kernel: kernel.operator), values),
    ):
        ms = {name: sum(kernel.ms for kernel in kernels) for name, kernels in groups.items()}
        sizes = {n: sum(map(work, {m for k in ks for m in k.modules})) for n, ks in groups.items()}
        rates = {name: ms[name] / sizes[name] for name in groups if sizes[name] and ms[name]}
        for name in rates:
            # At its fastest, as a kernel that the system interrupted looks just the same.
            if sum(kernel.fastest_ms for kernel in groups[name]) < _OUTLIER * timing.ms():
                continue
            peers = [rate for other, rate in rates.items() if other != name]
            if peers and (excess := rates[name] / median(peers)) > _OUTLIER_RATE:
                yield name, groups[name], excess


def _instead_of(asked: Precision, own: Compiled, commands: Commands) -> tuple[str, str]:
    """What to do about an engine that is slow in `asked`, and the command for it."""
    backend = commands.stages.backend
    native, floats = backend.native(), registry.native_float(backend)
    its_own = asked.quantized or (commands.stages.settings.vae_asked and asked not in native)
    if own.name == "vae_decoder" and its_own:
        return f"Decode in {floats.name}", commands.run(vae_precision=floats)
    if asked not in native:
        other = Precision.INT8 if asked.quantized and Precision.INT8 in native else floats
        if commands.stages.settings.level and not asked.quantized:
            return f"Use {other.name}, which is native here", commands.run(float_precision=None)
        return f"Use {other.name}, which is native here", commands.run_as(other)
    there = " on that GPU" if commands.stages.settings.target else ""
    return _other_back_end(commands) or (f"Find the fastest recipe{there}", commands.tune())


def _other_back_end(commands: Commands) -> tuple[str, str] | None:
    """If the user named one that `auto` ranks below another."""
    stages = commands.stages
    best, _ = registry.choose(replace(stages.settings, backend="auto"), True, running=False)
    if best == stages.backend_name:
        return None
    return f"Try {best}, which is usually faster here", commands.run(backend=best)
