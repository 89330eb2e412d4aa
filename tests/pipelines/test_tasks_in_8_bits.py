"""Each task loses about as much to 8 bits as plain txt2img does."""

from functools import cache
from statistics import fmean

import pytest

from bytefusion import BytefusionError, Pipeline
from companions import left_half, outline, picture
from oracle import PROMPT, psnr

INT8 = {"precision": "int8", "calibration_size": 32, "float_precision": "fp32"}
PROMPTS = [f"a large {c} heart on white" for c in ("red", "blue", "green", "black", "purple")]


@pytest.fixture(scope="module")
def score(companion):
    @cache
    def pipes(kind):
        more = {"model" if kind == "inpainter" else kind: companion(kind)} if kind else {}
        shared = {"model": "demo", "backend": "openvino"} | more
        return [Pipeline.load(**shared, **own) for own in ({"precision": "fp32"}, INT8)]

    def of(kind=None, **options):
        floats, ours = (pipe(PROMPTS, steps=10, batch_count=3, **options) for pipe in pipes(kind))
        quantized = {module.name for module in ours.latency.modules if module.precision == "INT8"}
        assert {name.lower() for name in quantized} == {"unet", kind} - {None, "inpainter"}
        return fmean(map(psnr, floats.images, ours.images))

    return of


@pytest.fixture(scope="module")
def plain(score):
    return score()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (None, {"input_image": picture(colour="red", background="white")}),
        (None, {"input_image": picture(), "strength": 1}),
        (None, {"input_image": picture(), "mask": left_half()}),
        ("inpainter", {"input_image": picture(), "mask": left_half()}),
        ("controlnet", {"control_image": outline()}),
        ("refiner", {}),
    ],
    ids=["img2img", "strength 1", "inpaint", "9 channels", "controlnet", "refiner"],
)
def test_int8_is_within_3_db_of_txt2img(score, plain, kind, options):
    assert 35 < plain - 3 < score(kind, **options) < 100


def test_each_networks_statistics_move_as_a_file_of_their_own(cli, companion, tmp_path):
    models = {kind: companion(kind) for kind in ("controlnet", "refiner")}
    flags = [f"--{kind}={folder}" for kind, folder in models.items()]
    cli("calibrate", "--model=demo", *flags, "--calibration-size=32", "--output=s.safetensors")
    files = sorted(tmp_path.glob("s*.safetensors"))
    assert [file.stem for file in files] == ["s-controlnet", "s-refiner", "s"]
    options = {"precision": "int8", "statistics": files, "cache_dir": tmp_path / "c"}
    stages = Pipeline.load("demo", **models, **options).stages
    assert [stages.statistics_file(name) for name in models] == files[:2]
    with pytest.raises(BytefusionError, match=r"s-controlnet\.safetensors was calibrated on other"):
        Pipeline.load("demo", **options)(PROMPT)
