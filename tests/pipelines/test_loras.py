"""LoRAs through the pipeline. Refits are in engines/test_tensorrt_run.py."""

import json
import os
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from PIL import Image

import adapters
from adapters import STEPS, named, pairs, stock_images, write
from bytefusion import BytefusionError, Pipeline
from bytefusion.engines.tensorrt.lowering import lowering_for
from bytefusion.graphs.export import export
from bytefusion.graphs.quantize import Quantizer
from bytefusion.models.components import Shapes
from bytefusion.pipelines.stages import Stages
from bytefusion.precision import Precision
from bytefusion.settings import BuildSettings
from oracle import PROMPT, assert_alike, psnr

lora_files = adapters.lora_files
FLOAT = {"backend": "torch", "device": "cpu", "precision": "fp32"}
SHAPES = Shapes(2, 16, 16)


def draw(pipe, **options):
    return pipe(PROMPT, **{"steps": STEPS} | options).images


def stages_for(**options):
    return Stages("demo", BuildSettings(**FLOAT | options), running=False)


@pytest.fixture
def pipe():
    return Pipeline.load("demo", **FLOAT)


@pytest.fixture
def rounded(monkeypatch):
    """The shape of each weight that is rounded from now on."""
    shapes, operands = [], Quantizer.operands

    def counting(self, floats, scales):
        shapes.append(floats.weight.shape)
        return operands(self, floats, scales)

    monkeypatch.setattr(Quantizer, "operands", counting)
    return shapes


def test_none_a_b_a_none(pipe, lora_files):
    seen = [draw(pipe)]
    for lora in (lora_files.a, lora_files.b, lora_files.a, lora_files.text):
        pipe.set_loras([lora])
        seen.append(draw(pipe))
        assert_alike(seen[-1], stock_images((lora, 1)), 50)
        assert psnr(*seen[-1], *seen[0]) < 35
    pipe.set_loras([])
    assert (draw(pipe), seen[1]) == (seen[0], seen[3])


def test_several_at_once_from_the_command_line(cli, tmp_path, lora_files):
    loras = (lora_files.a, 0.6), (lora_files.b, -0.5)
    words = [word for path, weight in loras for word in ("--lora", f"{path}:{weight}")]
    words += ["--backend", "onnxruntime", "--device", "cpu", "--fp32", "--steps", STEPS]
    result = cli("txt2img", PROMPT, "--model", "demo", *words, "--output-dir", tmp_path)
    assert result.exit_code == 0, result.output
    with Image.open(*tmp_path.glob("*.png")) as picture:
        assert_alike([picture], stock_images(*loras), 50)


@pytest.mark.parametrize(
    "options", [{"scheduler": "LCM"}, {"scheduler": "Euler", "timestep_spacing": "trailing"}]
)
def test_few_step_schedules(lora_files, options):
    pipe, options = Pipeline.load("demo", loras=lora_files.b, **FLOAT), options | {"steps": 4}
    expected = stock_images((lora_files.b, 1), guidance_scale=1, **options)
    assert_alike(draw(pipe, guidance_scale=1, **options), expected, 50)


def test_int8_reuses_the_statistics_and_loses_under_3_db(demo, lora_files):
    options = {"backend": "openvino", "precision": "int8"}
    plain, loras = demo(**options), [(lora_files.a, 0.5), (lora_files.b, 0.5)]
    pipe = Pipeline.load("demo", device="cpu", loras=loras, **options)
    assert pipe.stages.statistics_file() == plain.stages.statistics_file()
    floats = demo(**FLOAT), Pipeline.load("demo", loras=loras, **FLOAT)
    # One image's score moves by 10 dB with its seed.
    without, ours, usual, expected = (
        draw(own, steps=10, batch_count=8) for own in (plain, pipe, *floats)
    )
    floor = fmean(map(psnr, without, usual)) - 3
    assert fmean(map(psnr, without, expected)) < floor < fmean(map(psnr, ours, expected))


def test_calibrate_loras_measures_the_merged_model(lora_files, monkeypatch):
    def calibration(checkpoint, *_):
        raise BytefusionError(f"calibrating with {checkpoint.parts['text_encoder_2'].loras}")

    stages = stages_for(calibrate_loras=True, precision="int8")
    stages.recipe_of("unet")
    stages.set_loras(lora_files.text)
    assert stages.variant("unet"), "its statistics follow the text encoders"
    monkeypatch.setattr("bytefusion.pipelines.measured.Calibration", calibration)
    with pytest.raises(BytefusionError, match=r"calibrating with .*text\.safetensors"):
        stages.recipe_of("unet")


def test_only_engines_that_change_are_loaded_again(pipe, lora_files):
    draw(pipe)
    loads, load = [], pipe.stages.load
    pipe.stages.load = lambda name, *rest: loads.append(name) or load(name, *rest)
    for loras in (
        lora_files.text,
        [lora_files.text, lora_files.b],
        [lora_files.b, lora_files.text],
    ):
        pipe.set_loras(loras)
        draw(pipe, steps=1)
    assert loads == ["text_encoder_2", "unet"]


def test_a_failed_swap_leaves_the_pipeline_as_it_was(pipe, lora_files, tmp_path):
    pipe.set_loras(lora_files.text)
    before = draw(pipe)
    for loras, message in ((tmp_path / "none", "no LoRA"), ((lora_files.b, 1e30), "NaN")):
        with pytest.raises(BytefusionError, match=message):
            pipe.set_loras([loras])
        assert (draw(pipe), pipe.stages.settings.loras) == (before, lora_files.text)


def test_a_file_that_is_saved_again_is_read_again(tmp_path):
    file, config = tmp_path / "adapter_model.safetensors", tmp_path / "adapter_config.json"
    stages, digests = stages_for(), set()
    for seed, alpha in ((0, 4), (1, 4), (1, 8)):
        write(file, named("base_model.model.", pairs("unet", "mid_block.*to_q", seed=seed)))
        config.write_text(json.dumps({"lora_alpha": alpha}))
        if digests:
            with pytest.raises(BytefusionError, match="changed while it was in use"):
                stages.digest("unet")
        stages.set_loras(tmp_path)
        digests.add(stages.digest("unet"))
    assert len(digests) == 3


@pytest.mark.parametrize("precision", [Precision.INT8, Precision.FP8])
def test_the_plain_export_saves_rounding_and_changes_no_byte(
    tmp_path, lora_files, rounded, precision
):
    stages, lowering = stages_for(precision=precision), lowering_for(Precision.FP16, precision)
    plain, recipe = stages.components["unet"], stages.recipe("unet", SHAPES)
    some = ("mid_block.resnets", "up_blocks.0.upsamplers", "up_blocks.1.attentions.0")
    recipe = replace(recipe, layers={n: x for n, x in recipe.layers.items() if n.startswith(some)})
    stages.set_loras(lora_files.b)
    merged, files, counts = stages.components["unet"], [], []
    for index, (unet, base) in enumerate([(plain, None), (merged, None), (merged, tmp_path / "0")]):
        (folder := tmp_path / str(index)).mkdir()
        rounded.clear()
        export(unet, lowering, recipe, folder, base)
        files.append({file.name: file.read_bytes() for file in folder.iterdir()})
        counts.append(len(rounded))
    assert files[0] != files[1] == files[2]
    assert counts[2] < counts[1] - 3


@pytest.mark.parametrize(("backend", "stage"), [("torch", "engine"), ("onnxruntime", "onnx")])
def test_stages_find_the_plain_artifact(tmp_path, rounded, backend, stage):
    lora = write(tmp_path / "x.safetensors", named("unet.", pairs("unet", "mid_block.*conv1")))
    made = []
    for place, sets in (("cold", [lora]), ("warm", [None, lora])):
        places = {"onnx_dir": tmp_path / place, "engine_dir": tmp_path / place}
        stages = stages_for(backend=backend, precision="int8", quant_level=1, **places)
        for loras in sets:
            stages.set_loras(loras)
            rounded.clear()
            files = getattr(stages, stage)("unet", SHAPES).folder.iterdir()
        made.append({file.name: file.read_bytes() for file in files})
    assert made[0] == made[1]
    assert rounded == [(96, 96, 3, 3)] * 2


@pytest.mark.parametrize("own_folder", [False, True])
def test_a_sweep_keeps_the_plain_files_and_the_last_three_used(tmp_path, lora_files, own_folder):
    stages = stages_for(cache_dir=tmp_path, onnx_dir=tmp_path / "own" if own_folder else None)
    folders = {}
    for tick, weight in enumerate((0, 1, 2, 3, 1, 4, 5)):
        stages.set_loras([(lora_files.text, weight)])
        folders[weight] = stages.onnx("text_encoder_2", Shapes()).folder
        os.utime(folders[weight], (tick, tick))
    kept = [weight for weight, folder in folders.items() if folder.exists()]
    assert kept == ([*folders] if own_folder else [0, 1, 4, 5])


def test_refit_is_refused_where_it_cannot_work():
    with pytest.raises(BytefusionError, match="torch back end: it cannot refit"):
        stages_for(refit=True)
    with pytest.raises(BytefusionError, match="--calibrate-loras needs a new one"):
        stages_for(refit=True, calibrate_loras=True, precision="int8")


def test_tensorrt_rtx_builds_engines_with_a_lora_in(lora_files, tmp_path):
    """The step's part takes long to build, and is the graph that the build tests compile."""
    pytest.importorskip("tensorrt_rtx")
    from tensorrt_double import structure

    options = {"backend": "tensorrt-rtx", "device": None, "target": "sm89", "precision": "int8"}
    recipe = tmp_path / "recipe.toml"  # so that the prompt's part has 8-bit layers
    recipe.write_text('[layers]\n"*.attn2.to_[kv]" = "quantized"')
    stages = stages_for(recipe=recipe, **options)
    plain = stages.jobs("unet", SHAPES)[0].onnx()
    stages.set_loras(lora_files.a)
    step, prompt = stages.jobs("unet", SHAPES)
    assert step.onnx() != plain and structure(step.onnx()) == structure(plain)
    assert stages.backend.build(prompt, tmp_path).eight_bit
    assert stages.engine("text_encoder", Shapes()).details["kernels"]["total"]
    stages.settings = replace(stages.settings, refit=True)
    if not torch.cuda.is_available():
        with pytest.raises(BytefusionError, match="cannot build refittable engines with no GPU"):
            stages.engine("text_encoder", Shapes())


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "decibels"), [("fp16", 35), ("int8", 22), ("fp8", 22)])
@pytest.mark.parametrize("backend", ["tensorrt", "tensorrt-rtx"])
def test_a_gpu_refits(lora_files, backend, precision, decibels):
    try:
        pipe = Pipeline.load("demo", backend=backend, precision=precision, refit=True)
    except BytefusionError as error:
        pytest.skip(str(error))
    seen = [draw(pipe)]
    for lora in (lora_files.a, lora_files.b, lora_files.a, lora_files.text):
        pipe.set_loras(lora)
        seen.append(draw(pipe))
        assert_alike(seen[-1], stock_images((lora, 1)), decibels)
    pipe.set_loras(None)
    assert (draw(pipe), seen[1]) == (seen[0], seen[3])
