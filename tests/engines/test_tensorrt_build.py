"""Real TensorRT-RTX engines, which build with no GPU."""

import json
import re
import signal
from types import SimpleNamespace

import pytest

from bytefusion import BytefusionError
from bytefusion.calibration.recipe import PROMPT_READERS
from bytefusion.engines import devices
from bytefusion.engines.tensorrt import TensorRT
from bytefusion.engines.tensorrt.build import build_engine, plan_file
from bytefusion.engines.tensorrt.log import log
from bytefusion.engines.tensorrt.lowering import get_classic_lowering
from bytefusion.models.components import Shapes
from bytefusion.pipelines.stages import Stages
from bytefusion.settings import BuildSettings

trt = pytest.importorskip("tensorrt_rtx")

SHAPES = Shapes(2, 16, 16)


def stages_for(target="sm89", **options):
    settings = BuildSettings(backend="tensorrt-rtx", target=target, **options)
    return Stages("demo", settings, running=False)


def test_fp16_builds(cli, tmp_path):
    result = cli("build", "--model", "demo", "--target", "sm89", "--fp16", "--report", "r.json")
    assert result.exit_code == 0, result.output
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["backend"] == "tensorrt-rtx"
    kernels = {
        artifact["component"]: (tmp_path / artifact["path"]).with_name("kernels.txt").read_text()
        for artifact in report["artifacts"]
    }
    assert list(kernels) == ["text_encoder", "text_encoder_2", "unet", "vae_decoder"]
    assert len(re.findall(r"^Name: _gemm_mha", kernels["unet"], re.MULTILINE)) == 34
    assert "Datatype: Half" in kernels["unet"]
    assert "Datatype: Half" in kernels["vae_decoder"]
    assert all(artifact["kernels"]["eight_bit"] == 0 for artifact in report["artifacts"])


@pytest.mark.parametrize("level", [1, 2, 2.5, 3, 4])
@pytest.mark.parametrize(("precision", "datatype"), [("int8", "Int8"), ("fp8", "FP8")])
def test_every_level_compiles_to_8_bit_kernels(precision, datatype, level, caplog):
    stages = stages_for(precision=precision, quant_level=level)
    engine, recipe = stages.engine("unet", SHAPES), stages.recipe("unet", SHAPES)
    kernels = (engine.folder / "kernels.txt").read_text().splitlines()
    eight_bit = [k for k in kernels if f"Datatype: {datatype}" in k.partition("Outputs:")[0]]
    compiled = set(re.findall(r"([\w.]+)/(?:Conv|MatMul)", "".join(eight_bit)))
    assert compiled >= recipe.layers.keys()
    counts = engine.details["kernels"]
    assert (counts["total"], counts["eight_bit"]) == (len(kernels), len(eight_bit))
    each_step = kernels[: -counts["per_prompt"]]
    assert not re.search(r"attn2\.to_[kv]/MatMul", "".join(each_step))
    assert sum(k.startswith("Name: _gemm_mha") for k in eight_bit) == len(recipe.attentions)
    assert "slower than float" not in caplog.text


def test_every_task_builds_in_8_bits(cli, companion, tmp_path):
    models = [f"--{kind}={companion(kind)}" for kind in ("controlnet", "refiner")]
    options = "--target sm89 --int8 --calibration-size 32 --max-prompt-tokens 150 --report r.json"
    result = cli("build", "--model", companion("inpainter"), *models, *options.split())
    assert result.exit_code == 0, result.output
    assert "tokens 77-154" in result.output and "slower than float" not in result.output
    built = {a["component"]: a for a in json.loads((tmp_path / "r.json").read_text())["artifacts"]}
    assert {"vae_encoder", "refiner_text_encoder"} < built.keys()
    assert all(built[n]["kernels"]["eight_bit"] > 40 for n in ("unet", "controlnet", "refiner"))


@pytest.mark.parametrize(
    ("options", "variant"),
    [
        ({"precision": "fp8", "calibration_size": 32}, {}),
        ({"precision": "fp16"}, {"seed": 1, "attention": False}),
    ],
)
def test_a_controlnet_builds_in_the_other_formats(companion, options, variant):
    stages = stages_for(controlnet=companion("controlnet", **variant), **options)
    kernels = stages.engine("controlnet", SHAPES).details["kernels"]
    assert 0 < kernels["per_prompt"] < kernels["total"] / 3
    assert (kernels["eight_bit"] > 40) == (options["precision"] == "fp8")


def test_an_inspectors_list_replaces_the_logs_and_the_memory_is_the_builders(tmp_path):
    stages = stages_for()
    (job,) = stages.jobs("text_encoder", Shapes())
    layer = {"Name": "fc/MatMul", "LayerType": "gemm", "Inputs": [{"Datatype": "Int8"}]}
    options = {"capability": 89, "inspected": lambda: json.dumps({"Layers": [layer]})}
    kernels = build_engine(stages.backend._trt, job, tmp_path, **options)
    assert (kernels.total, kernels.eight_bit) == (1, 1)
    assert 0 < kernels.weight_bytes < plan_file(job, tmp_path).stat().st_size
    assert kernels.scratch_bytes > 0
    assert stages.backend.describe(job, tmp_path).kernels[0].modules == ("fc",)


@pytest.mark.parametrize(
    ("version", "capability", "cause"),
    [("10.7.0", 89, ">=10.8"), ("12.0.0", 89, "<12"), ("10.16.1.11", 70, "sm75 or newer")],
)
def test_a_tensorrt_that_cannot_work_is_refused(monkeypatch, version, capability, cause):
    monkeypatch.setattr(TensorRT, "_trt", SimpleNamespace(__version__=version))
    monkeypatch.setattr(devices, "require_device", lambda device: None)
    monkeypatch.setattr(devices, "compute_capability", lambda device: capability)
    with pytest.raises(BytefusionError, match=cause):
        TensorRT(None, None).require(running=True)


def test_the_int8_decoder_compiles_to_8_bit_kernels():
    stages, shapes = stages_for(vae_precision="int8"), Shapes(1, 16, 16)
    kernels = stages.engine("vae_decoder", shapes).details["kernels"]
    assert kernels["eight_bit"] >= len(stages.recipe("vae_decoder", shapes).layers) > 10


def test_fp8_for_a_gpu_without_it_is_refused_before_any_work(cli, tmp_path):
    result = cli(
        "build", "--backend", "tensorrt-rtx", "--target", "sm86", "--fp8", "--cache-dir", "c"
    )
    assert result.exit_code == 1
    assert "does not run FP8" in result.output
    assert not (tmp_path / "c").exists()


@pytest.mark.parametrize("option", ["precision", "vae_precision", "float_precision"])
def test_fp32_for_sm75_is_rejected_before_building(option):
    with pytest.raises(BytefusionError, match=r"not run FP32 on sm75\. Choose from FP16, INT8"):
        stages_for("sm75", **{option: "fp32"})


def test_int8_for_sm75_quantizes_only_linears(caplog):
    stages = stages_for("sm75", precision="int8")
    engine = stages.engine("unet", SHAPES)
    listing = stages.backend.describe(stages.jobs("unet", SHAPES)[0], engine.folder)
    int8_layers = {
        module
        for kernel in listing.kernels
        if kernel.precision == "int8"
        for module in kernel.modules
    }
    step_layers = {
        name for name in stages.recipe("unet", SHAPES).layers if not name.endswith(PROMPT_READERS)
    }
    assert int8_layers >= step_layers != set()
    assert "slower than float" not in caplog.text
    assert not stages.backend.int8_decoder
    assert stages_for("sm86").backend.int8_decoder


@pytest.mark.parametrize(
    ("name", "options", "fix"),
    [
        ("unet", {"precision": "int8", "quant_level": 1}, "Raise --quant-level"),
        ("vae_decoder", {"vae_precision": "int8"}, "Leave out --vae-precision"),
    ],
)
def test_int8_convolutions_alone_are_rejected_for_sm75(name, options, fix):
    with pytest.raises(BytefusionError, match=f"no INT8 convolutions for sm75. {fix}"):
        stages_for("sm75", **options).recipe(name, SHAPES)


@pytest.mark.parametrize(("precision", "level"), [("fp16", None), ("fp8", 4)])
def test_4d_attention_fuses_too(precision, level):
    """Classic TensorRT's graph, in the only builder that needs no GPU."""
    stages = stages_for(precision=precision, quant_level=level)
    stages.backend.lowering = get_classic_lowering
    kernels = (stages.engine("unet", SHAPES).folder / "kernels.txt").read_text()
    assert len(re.findall(r"^Name: _gemm_mha", kernels, re.MULTILINE)) == 34


def test_the_optimization_level_reaches_the_builder_and_the_cache_key(tmp_path, monkeypatch):
    levels = []
    build = trt.Builder.build_serialized_network

    def record_level(builder, network, config):
        levels.append(config.builder_optimization_level)
        return build(builder, network, config)

    monkeypatch.setattr(trt.Builder, "build_serialized_network", record_level)
    for level in (None, 3, 0):
        stages_for(optimization_level=level, engine_dir=tmp_path).engine("text_encoder", Shapes())
    assert levels == [3, 0]


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_8_bit_engines_default_to_optimization_level_4(precision):
    stages = stages_for(precision=precision)
    assert [job.optimization_level for job in stages.jobs("unet", SHAPES)] == [4, 4]
    assert [job.optimization_level for job in stages.jobs("text_encoder", Shapes())] == [3]


def fail_to_load_engine():
    raise RuntimeError("deserialize_cuda_engine failed: out of memory")


@pytest.mark.parametrize(
    "inspect_engine", [fail_to_load_engine, lambda: '{"Layers": ["a"]}', lambda: '{"Layers": []}']
)
def test_an_engine_whose_kernels_cannot_be_listed_is_kept(tmp_path, caplog, inspect_engine):
    (job,) = stages_for().jobs("text_encoder", Shapes())
    assert build_engine(trt, job, tmp_path, capability=89, inspected=inspect_engine) is None
    assert plan_file(job, tmp_path).stat().st_size > 0
    assert "CLIP was built, but its kernels could not be listed" in caplog.text


def test_a_parser_error_names_the_module_and_the_reason(tmp_path, monkeypatch):
    def corrupt(component, lowering, recipe, folder, *_):
        (folder / "model.onnx").write_bytes(b"not a graph")

    monkeypatch.setattr("bytefusion.graphs.export.export", corrupt)
    with pytest.raises(BytefusionError, match=r"(?s)could not build CLIP: parsing .*ONNX.*doctor"):
        stages_for(cache_dir=tmp_path).engine("text_encoder", Shapes())


def test_ctrl_c_inside_a_callback_stops_the_build(tmp_path, monkeypatch):
    def interrupt_the_builder(*_):
        if signal.getsignal(signal.SIGINT) is not usual:
            signal.raise_signal(signal.SIGINT)

    usual = signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(log, "debug", interrupt_the_builder)
    with pytest.raises(KeyboardInterrupt):
        stages_for(engine_dir=tmp_path).engine("text_encoder", Shapes())
    assert not list(tmp_path.glob("text_encoder*"))
    assert signal.getsignal(signal.SIGINT) is usual
