"""Single files against stock diffusers, and against the folders that they were made from."""

import json
import shutil
from dataclasses import asdict, replace

import diffusers
import pytest
import torch
from safetensors.torch import load_file

import single_files
from bytefusion import BytefusionError, Pipeline, bench
from bytefusion.calibration.statistics import Statistics
from bytefusion.models.checkpoint import DEMO
from bytefusion.models.opening import open_checkpoint
from bytefusion.models.stored import Stored, stored_bytes
from bytefusion.pipelines.stages import Stages
from bytefusion.settings import BuildSettings
from bytefusion.workflows.bench import ours, race, stock
from bytefusion.workflows.bench.trial import Work
from companions import left_half, outline, picture
from oracle import PROMPT, assert_alike, psnr, stock_images
from single_files import write

FLOAT = {"backend": "torch", "precision": "fp32", "device": "cpu"}
STEPS = 3


@pytest.fixture(scope="module")
def tensors():
    return single_files.checkpoint(DEMO)


@pytest.fixture(scope="module")
def file(tensors, tmp_path_factory):
    return write(tmp_path_factory.mktemp("single") / "demo.safetensors", tensors, "v_pred")


@pytest.fixture
def configs(tmp_path, edit_json):
    """No weights, and a scheduler that predicts noise as SDXL's does, which is wrong here."""
    folder = shutil.copytree(DEMO, tmp_path / "c", ignore=shutil.ignore_patterns("*.safetensors"))
    edit_json(folder / "scheduler/scheduler_config.json", prediction_type="epsilon")
    return folder


@pytest.fixture
def darker(model):
    """A pipeline's folder with another VAE."""
    (path,) = (model / "vae").glob("*.safetensors")
    state = {name: value.clone() for name, value in load_file(path).items()}
    write(path, state | {"decoder.conv_out.bias": state["decoder.conv_out.bias"] - 0.3})
    return model


def draw(model, call=(), **options):
    return Pipeline.load(model, **FLOAT | options)(PROMPT, steps=STEPS, **dict(call)).images


def opened(model="demo", **options):
    return open_checkpoint(model, BuildSettings(**options))


def assert_same_tensors(part, other):
    first, second = Stored(part), Stored(other)
    assert first.shapes == second.shapes
    names = list(first.shapes)
    assert all(map(torch.equal, first.mapped(names), second.mapped(names)))
    assert all(map(torch.equal, map(first.__getitem__, names[::7]), second.mapped(names[::7])))


def test_the_markers_set_the_schedule(tensors, file, configs, tmp_path):
    pipe = diffusers.StableDiffusionXLPipeline.from_single_file(
        str(file), config=str(configs), dtype=torch.float32
    )
    own = pipe.scheduler

    def theirs(**changes):
        pipe.scheduler = own.from_config(own.config, **changes)
        seeded = torch.Generator().manual_seed(0)
        return pipe(PROMPT, num_inference_steps=STEPS, guidance_scale=2, generator=seeded).images

    v = {"prediction_type": "v_prediction"}
    assert_alike(plain := draw(file, model_config=configs), theirs(**v), 50)
    assert psnr(*plain, *theirs()) < 20

    zero = write(tmp_path / "zero.SAFETENSORS", tensors, "v_pred", "ztsnr")
    images, v["timestep_spacing"] = draw(zero, model_config=configs), "trailing"
    assert_alike(images, theirs(**v, rescale_betas_zero_snr=True), 50)
    assert psnr(*images, *theirs(**v)) < 45


@pytest.mark.parametrize(
    ("metadata", "predicts"),
    [
        ({}, "epsilon"),
        ({"modelspec.predict_key": "epsilon"}, "epsilon"),
        ({"modelspec.prediction_type": "v"}, "v_prediction"),
        ({"modelspec.prediction_type": "V_Prediction"}, "v_prediction"),
        ({"modelspec.predict_key": "v"}, "v_prediction"),
    ],
)
def test_without_markers_the_metadata_or_else_the_config_decides(
    tensors, configs, tmp_path, metadata, predicts
):
    path = write(tmp_path / "a.safetensors", tensors, **metadata)
    assert opened(path, model_config=configs).configs["scheduler"]["prediction_type"] == predicts


def test_prediction_type_option_overrides_markers_and_config(tensors, file, configs, tmp_path):
    overridden = opened(file, model_config=DEMO, prediction_type="epsilon")
    assert overridden.configs["scheduler"]["prediction_type"] == "epsilon"
    path = write(tmp_path / "a.safetensors", tensors, "ztsnr")
    config = opened(path, model_config=configs, prediction_type="v_prediction").configs["scheduler"]
    assert (config["prediction_type"], config["rescale_betas_zero_snr"]) == ("v_prediction", True)


def test_int8_is_as_close_as_from_the_folder(demo, file, configs, statistics_file, tmp_path):
    # The folder's statistics serve, as the weights are the same and calibrating again is slow.
    seen, path = Statistics.load(statistics_file), tmp_path / "statistics"
    digest = Stages(file, BuildSettings(model_config=configs, **FLOAT)).digest("unet")
    replace(seen, source={**seen.source, "unet": digest}).save(path)
    options = {"backend": "torch", "precision": "int8", "float_precision": "fp32"}
    images = draw(file, model_config=configs, statistics=path, **options)
    (exact,) = stock_images(steps=STEPS)
    plain = psnr(*demo(**options)(PROMPT, steps=STEPS).images, exact)
    assert 20 < plain - 3 < psnr(*images, exact)


def test_every_tensor_is_the_folders_and_a_second_run_converts_nothing(file, monkeypatch):
    folder = opened().parts
    opened(file, model_config=DEMO)
    monkeypatch.delattr("bytefusion.models.original._convert")
    parts = opened(file, model_config=DEMO).parts
    for name in ("text_encoder", "text_encoder_2", "unet", "vae"):
        assert_same_tensors(parts[name], folder[name])
        assert stored_bytes(parts[name]) == pytest.approx(stored_bytes(folder[name]), rel=0.05)


def test_an_inpainting_file_is_its_folder(companion, tmp_path):
    folder = companion("inpainter")
    path = write(tmp_path / "a.safetensors", single_files.checkpoint(folder))
    checkpoint = opened(path, model_config=DEMO)
    assert checkpoint.inpaints
    assert_same_tensors(checkpoint.parts["unet"], opened(folder).parts["unet"])


def test_fp8_weights_are_read_as_fp16(tensors, tmp_path):
    small = {key: value.to(torch.float8_e4m3fn) for key, value in tensors.items()}
    whole = {key: value.half() for key, value in small.items()}
    paths = write(tmp_path / "8.safetensors", small), write(tmp_path / "16.safetensors", whole)
    for name in ("unet", "text_encoder_2"):
        assert_same_tensors(*(opened(path, model_config=DEMO).parts[name] for path in paths))


def test_a_file_without_a_vae_draws_with_another(tensors, darker, tmp_path):
    bare = {key: value for key, value in tensors.items() if not key.startswith("first_stage")}
    path = write(tmp_path / "bare.safetensors", bare)
    with pytest.raises(BytefusionError, match=r"no vae in it.*--vae"):
        opened(path, model_config=DEMO)
    vae = write(tmp_path / "vae.safetensors", single_files.vae(darker / "vae", ""))
    images = draw(path, model_config=DEMO, vae=vae)
    assert_alike(images, stock_images(folder=darker, steps=STEPS), 50)
    assert psnr(*images, *stock_images(steps=STEPS)) < 30


def test_a_vae_comes_in_every_form(darker, tmp_path):
    whole = write(tmp_path / "whole.safetensors", single_files.checkpoint(darker))
    training = {"model_ema.decay": torch.ones(()), "loss.logvar": torch.ones(())}
    own = write(tmp_path / "own.safetensors", single_files.vae(darker / "vae", "") | training)
    wanted = opened(darker).parts["vae"]
    for place in (darker, darker / "vae", *wanted.weight_files, whole, own):
        part = opened(vae=place).parts["vae"]
        assert part.config == wanted.config
        assert_same_tensors(part, wanted)


def test_the_cache_tells_apart_networks_vaes_and_configs(tensors, file, configs, darker, edit_json):
    def digests(model=file, **options):
        stages = Stages(model, BuildSettings(model_config=configs, **FLOAT, **options))
        return {name: stages.digest(name) for name in stages.checkpoint.parts}

    def changed(**options):
        return {name for name, _ in digests(**options).items() - first.items()}

    first = digests()
    assert len({*first.values()}) == len(first)
    assert changed(vae=darker) == changed(vae=next(darker.glob("vae/*.safetensors"))) == {"vae"}
    edit_json(configs / "vae/config.json", scaling_factor=2)
    edit_json(configs / "unet/config.json", norm_eps=1e-3)
    assert changed() == {"vae", "unet"}
    unmarked = write(darker / "unmarked.safetensors", tensors)
    assert digests(unmarked)["scheduler"] != first["scheduler"]


def test_controlnet_and_refiner_files_need_no_config(companion, tmp_path):
    nets = companion("controlnet"), companion("controlnet", seed=1, attention=False)
    files = [
        write(tmp_path / "whole.safetensors", single_files.denoiser(nets[0], "control_model.")),
        write(tmp_path / "small.safetensors", single_files.read(nets[1])[0]),
    ]
    folder = companion("refiner")
    refiner = write(tmp_path / "r.safetensors", single_files.checkpoint(folder), "v_pred")
    call = {"control_image": [outline(), picture()], "refiner_start": 0.5}
    images = draw("demo", call, controlnet=files, refiner=refiner)
    assert_alike(images, draw("demo", call, controlnet=nets, refiner=folder), 60)
    assert psnr(*images, *stock_images(steps=STEPS)) < 35

    given = opened(refiner=refiner, model_config=folder).configs["refiner"]
    assert given == opened(refiner=folder).configs["refiner"]
    (weights,) = nets[0].glob("*.safetensors")
    assert opened(controlnet=weights).configs["controlnet"] == single_files.read(nets[0])[1]


def test_what_is_not_used_is_named(tensors, tmp_path, caplog):
    known = {"model_ema.decay": torch.ones(())}
    opened(write(tmp_path / "a.safetensors", tensors | known, "v_pred"), model_config=DEMO)
    assert not caplog.text
    opened(write(tmp_path / "b.safetensors", tensors, "stowaway"), model_config=DEMO)
    assert "not read, such as stowaway" in caplog.text
    opened(model_config=DEMO)
    assert "--model-config has no effect" in caplog.text


@pytest.fixture
def field(monkeypatch):
    """The work of each of bench's contenders, as its process would receive it."""
    monkeypatch.setattr("bytefusion.workflows.bench.field.race", lambda field, rounds: field)

    def works(model, **options):
        usual = {"device": "cpu", "float_precision": "fp32", "cold": False, "steps": STEPS}
        entries = bench(model, ["fp32@torch"], **{"prompt": PROMPT} | usual | options).entries
        texts = (json.dumps(asdict(entry.work), default=race._plain) for entry in entries)
        return [Work(**json.loads(text)) for text in texts]

    return works


def test_benchs_stock_pipeline_draws_the_same_image(field, file, configs, darker, monkeypatch):
    call = {
        "guidance_rescale": 0.9,
        "guidance_scale": 6,
        "prompt_2": "a small green ring",
        "negative_prompt_2": "a blue square",
        "timestep_spacing": "trailing",
    }
    drawn, kind = [], diffusers.StableDiffusionXLPipeline
    real = kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda *a, **k: drawn.append(real(*a, **k).images))
    vae = write(darker / "vae.safetensors", single_files.vae(darker / "vae", ""))
    stock.load(field(file, model_config=configs, vae=vae, **call)[0])(STEPS)
    stock.load(field("demo", vae=darker, **call)[0])(STEPS)
    wanted = draw(darker, call)
    assert_alike([*drawn[0], *drawn[1]], wanted * 2, 50)


def test_benchs_stock_pipeline_follows_pictures(field, companion, demo, tmp_path, monkeypatch):
    paths = {name: tmp_path / f"{name}.png" for name in ("input_image", "mask", "control_image")}
    for path, image in zip(paths.values(), (picture(), left_half(), outline()), strict=True):
        image.save(path)
    drawn, kind = [], diffusers.StableDiffusionXLControlNetInpaintPipeline
    real, net = kind.__call__, companion("controlnet")
    monkeypatch.setattr(kind, "__call__", lambda *a, **k: drawn.extend(real(*a, **k).images))
    call = paths | {"controlnet_scale": 2, "strength": 0.7}
    work = field("demo", controlnet=net, **call)[0]
    stock.load(work)(STEPS)
    pipe = demo(backend="torch", precision="fp32", controlnet=net)
    assert_alike(drawn, pipe(work.prompt, steps=STEPS, **call).images, 50)


def test_bench_times_alone_what_stock_would_not_draw(field, companion, tmp_path):
    picture().save(path := tmp_path / "picture.png")
    cases = [
        {"refiner": companion("refiner"), "refiner_start": 0.8},
        {"controlnet": (companion("controlnet"),), "control_image": (path,)},
        {"input_image": path, "strength": 0.7},
        {"prompt": "a (red:1.5) star"},
        {"negative_prompt_2": "red " * 80},
    ]
    for case in (cases[0], *cases[3:]):
        with pytest.raises(BytefusionError, match="--stock none"):
            field("demo", **case)
    together = {key: value for case in cases for key, value in case.items()}
    drawing = ours.load(*field("demo", stock="none", **together))
    assert drawing(1).unet_calls == 1
    whole = drawing(STEPS)
    assert whole.unet_calls == 1 and {"VAE-Enc", "ControlNet", "Refiner"} < whole.ms.keys()
    with pytest.raises(BytefusionError, match="pictures as files"):
        field("demo", stock="none", input_image=picture())
    with pytest.raises(BytefusionError, match="no step"):
        field("demo", stock="none", input_image=path, strength=0)
