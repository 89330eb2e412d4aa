"""8-bit images of the demo model, on inputs that calibration did not see."""

from statistics import median

import pytest

from benchmarks.outliers import write_outlier_model
from bytefusion import Pipeline
from bytefusion.models.checkpoint import DEMO
from demo_model.score import HELD_OUT
from oracle import psnr

ENGINE_OPTIONS = {"backend": "openvino", "float_precision": "fp32"}
INT8_OPTIONS = {"precision": "int8", "quant_level": 3, **ENGINE_OPTIONS}
NARROW_PROMPTS = [
    f"a {colour} {shape} on white" for colour in ("red", "blue") for shape in ("circle", "square")
]


def generate_images(pipe, weight, scenes):
    prompts = [f"a ({s.colour} {s.shape}:{weight}) on {s.background}" for s in scenes]
    return pipe(prompts, seed=9000, steps=6).images


@pytest.fixture(scope="module")
def measure_psnr(demo):
    """The median against FP32, because any small error changes the layout of a few images."""
    reference_pipe = demo(precision="fp32", **ENGINE_OPTIONS)

    def measure(pipe, weight=1, scenes=HELD_OUT[::6]):
        references = generate_images(reference_pipe, weight, scenes)
        return median(map(psnr, references, generate_images(pipe, weight, scenes)))

    return measure


@pytest.mark.parametrize(("weight", "min_psnr_db"), [(1, 47), (2, 43), (4, 43), (-4, 37)])
def test_int8_covers_every_allowed_prompt_weight(demo, measure_psnr, weight, min_psnr_db):
    assert measure_psnr(demo(**INT8_OPTIONS), weight) > min_psnr_db


def test_fp8_covers_the_largest_prompt_weight(demo, measure_psnr):
    assert measure_psnr(demo(precision="fp8", **ENGINE_OPTIONS), 4) > 35


@pytest.fixture(scope="module")
def narrow_psnr(measure_psnr):
    """On every scene, because the median of a few moves by 2 dB with the weights' rounding."""
    pipe = Pipeline.load("demo", calibration_prompts=NARROW_PROMPTS, **INT8_OPTIONS)
    return measure_psnr(pipe, scenes=HELD_OUT)


def test_four_calibration_prompts_cover_other_colours_and_shapes(narrow_psnr):
    assert narrow_psnr > 42


def test_smoothing_removes_outlier_channels(measure_psnr, narrow_psnr, tmp_path):
    model = write_outlier_model(DEMO, tmp_path / "model")
    pipe = Pipeline.load(model, calibration_prompts=NARROW_PROMPTS, **INT8_OPTIONS)
    assert measure_psnr(pipe, scenes=HELD_OUT) > narrow_psnr - 2
