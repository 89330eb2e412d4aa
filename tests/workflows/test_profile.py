import json
import shlex
from dataclasses import replace

import pytest

from bytefusion import BytefusionError, Pipeline, profile
from bytefusion.engines.onnxruntime import OnnxRuntime
from bytefusion.graphs.lowering import Lowering
from bytefusion.models.components import Shapes
from bytefusion.pipelines.stages import Stages
from bytefusion.reports.layers import ATTENTION, LAYER_KINDS
from bytefusion.reports.profile import OTHER, QUANTIZE, SideBySide
from bytefusion.settings import BuildSettings
from bytefusion.workflows.census import take_census
from bytefusion.workflows.commands import Commands
from bytefusion.workflows.verdict import faults_as_timed

CONV = "mid_block.resnets.0.conv1"


@pytest.fixture(scope="module")
def healthy():
    return profile("demo", "int8", backend="openvino", calls=7)


def test_all_the_time_goes_to_real_modules(healthy):
    floats, own = healthy.timings
    assert (floats.ms(QUANTIZE), own.configuration) == (0, "INT8 level 2.5")
    for timing in healthy.timings:
        spent = timing.by_module()
        assert sum(spent.values()) == pytest.approx(timing.ms())
        assert sum(timing.by_kind().values()) == pytest.approx(timing.ms())
        multiplied = {m for k in timing.kernels if k.kind in LAYER_KINDS for m in k.modules}
        once = ("attn2.to_k", "attn2.to_v")
        assert multiplied == {x.name for x in timing.compiled.layers if not x.name.endswith(once)}
    assert any(k.kind == QUANTIZE and CONV in k.modules for k in own.kernels)
    # Whether so small a model gains from INT8 depends on the machine and the moment.
    assert {finding.cause for finding in healthy.findings} <= {"slower", "overhead", "first_call"}


def test_the_trace_has_each_kernel_inside_its_block(healthy):
    events = json.loads(healthy.trace())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    for (pid, name), timing in zip(names.items(), healthy.timings, strict=True):
        spans, now = [e for e in events if e["ph"] == "X" and e["pid"] == pid], 0
        for span in spans:
            assert span["ts"] == now
            if span["cat"] == "block":
                end = now + span["dur"]
            else:
                now += span["dur"]
                assert now <= end
        assert (name, now / 1000) == (timing.configuration, pytest.approx(timing.ms(), 0.01))


def test_uneven_calls_are_pointed_out(healthy):
    def headline(*calls_ms):
        return SideBySide([replace(healthy.timings[0], calls_ms=calls_ms)]).headline

    assert "vary by 3.0x" in headline(10, 10, 30)
    assert "vary" not in headline(10, 11, 12)


def test_fp8_on_a_cpu(cli, tmp_path):
    (tmp_path / "<b>.toml").write_text('precision = "fp8"\nlevel = 1')
    (tmp_path / "output").mkdir()
    (tmp_path / "output/profile.html").write_text("mine")
    options = ["--backend", "openvino", "--engine-dir", "e", "--calls", 2, "--report", "r.json"]
    result = cli("profile", "--recipe", "<b>.toml", *options)
    assert result.exit_code == 0, result.output
    assert result.output.count("Warning: UNet may be slower than float") == 1
    assert (
        "bytefusion txt2img --model demo --backend openvino --engine-dir e --int8" in result.output
    )
    report = json.loads((tmp_path / "r.json").read_text())
    (fallback,) = [finding for finding in report["findings"] if finding["cause"] == "fallback"]
    assert "openvino has no FP8 kernels" in fallback["text"]
    assert (tmp_path / "output/profile.html").read_text() == "mine"
    page = (tmp_path / report["page"]).read_text()
    assert "&lt;b&gt;.toml" in page and "<b>" not in page and CONV in page
    assert json.loads((tmp_path / report["trace"]).read_text())["traceEvents"]


def test_plain_qdq_on_onnx_runtime(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(OnnxRuntime, "lowering", lambda self, floats, _: Lowering(floats))
    options = {"backend": "onnxruntime", "device": "cpu", "engine_dir": tmp_path}
    found = profile("demo", "int8:1", calls=1, **options)
    assert caplog.text.count("UNet may be slower than float") == 1
    assert "100% of its INT8 arithmetic" in caplog.text
    (fallback,) = [finding for finding in found.findings if finding.cause == "fallback"]
    assert "INT8 layers run in FP32" in fallback.text and "Q/DQ was not fused" in fallback.text
    assert "--backend openvino" in fallback.fix
    assert {
        k.operator for k in found.timings[1].kernels if k.kind == QUANTIZE and CONV in k.modules
    } >= {
        "QuantizeLinear",
        "DequantizeLinear",
    }


@pytest.fixture(scope="module")
def judge(healthy):
    """The verdict on real kernels with made-up times, in which INT8 halves the layers' time."""
    stages = Stages("demo", BuildSettings(backend="openvino", precision="int8"))
    census = take_census(stages.components["unet"], Shapes(2, 16, 16))

    def timed(timing, cost, slowing):
        def ms(kernel):
            if kernel.kind in LAYER_KINDS:
                usual = cost * sum(census.layers[m].products for m in kernel.modules)
            else:
                usual = 30 * max(census.outputs[m].numel() for m in kernel.modules)
            return usual * slowing(kernel) / 1e7

        kernels = [replace(k, ms=ms(k), fastest_ms=ms(k)) for k in timing.kernels]
        total = sum(kernel.ms for kernel in kernels)
        return replace(timing, kernels=kernels, calls_ms=[total] * 3, first_call_ms=2 * total)

    def verdict(slowing=lambda _: 1, layer=lambda x: x, alone=False, **changes):
        floats, own = (
            timed(healthy.timings[0], 4, lambda _: 1),
            timed(healthy.timings[1], 2, slowing),
        )
        compiled = replace(own.compiled, layers=list(map(layer, own.compiled.layers)))
        own = replace(own, compiled=compiled, **changes)
        found = faults_as_timed(
            own, None if alone else floats, census, Commands("demo", stages, {})
        )
        return {finding.cause: finding for finding in found}

    return verdict


def test_an_engine_that_pays_has_no_alarm(judge):
    assert judge() == judge(alone=True) == {}


def test_one_slow_call_is_noise(judge):
    assert judge(calls_ms=[1e4, 1, 1]) == {}


def test_quantizers_that_eat_the_gain(judge):
    def slowing(kernel):
        return 200 if kernel.kind == QUANTIZE else 1

    assert list(judge(slowing)) == ["slower", "overhead"]
    assert judge(slowing)["slower"].fix.startswith("bytefusion tune --model demo")
    assert list(judge(slowing, alone=True)) == ["overhead"]


def test_one_operator_or_layer_out_of_proportion(judge):
    found = judge(lambda kernel: 200 if (kernel.kind, kernel.operator) == (OTHER, "MVN") else 1)
    assert ": MVN takes" in found["outlier"].text
    found = judge(lambda k: 100 if k.kind == "convolution" and CONV in k.modules else 1)
    assert f": {CONV} takes" in found["outlier"].text
    assert "100 times" in found["outlier"].text


def test_a_reference_kernel_counts_by_its_time(judge):
    def marked(layer):
        return replace(layer, reference=layer.name == CONV)

    assert judge(layer=marked) == {}
    assert CONV in judge(lambda k: 30 if CONV in k.modules else 1, marked)["reference"].text


def test_float_attention_that_is_not_fused_counts_by_its_time(judge):
    def unfused(x):
        return replace(x, attention=x.attention and replace(x.attention, fused=False))

    assert judge(layer=unfused) == {}
    assert (
        "34 attentions"
        in judge(lambda k: 20 if k.kind == ATTENTION else 1, unfused)["attention"].text
    )


def test_first_call_compilation(judge):
    assert "--batch-count" in judge(first_call_ms=40_000)["first_call"].fix


@pytest.mark.parametrize(
    ("configs", "options", "cause"),
    [
        (["fp32", "int8", "fp8"], {}, "two configurations, not 3"),
        (["int8", "int8:2.5"], {}, "given twice"),
        ("int8", {"calls": 0}, "--calls"),
        ("int8", {"steps": 4}, "no option 'steps'"),
        ("int8", {"target": "sm89", "backend": "openvino"}, "takes no --target"),
    ],
)
def test_wrong_input_is_refused_before_any_work(configs, options, cause, tmp_path):
    with pytest.raises(BytefusionError, match=cause):
        profile("demo", configs, cache_dir=tmp_path, **options)
    assert not list(tmp_path.glob("[es]*"))


def test_a_dynamic_engine_is_named_and_its_fix_ends_that(cli, tmp_path):
    options = {"backend": "openvino", "engine_dir": tmp_path / "engines"}
    Pipeline.load("demo", precision="fp32", **options).build(height="64-128")
    (fix,) = (
        finding.fix
        for finding in profile("demo", "fp32", calls=1, **options).findings
        if finding.cause == "dynamic"
    )
    assert cli(*shlex.split(fix)[1:]).exit_code == 0
    assert profile("demo", "fp32", calls=1, **options).timings[0].configuration == "FP32"
