import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from bytefusion import BytefusionError
from bytefusion.models.checkpoint import DEMO
from bytefusion.workflows.scores import IDENTICAL_PSNR, Perceptual, psnr, ssim
from oracle import stock_images


@given(st.integers(11, 40), st.integers(11, 40), st.integers(2, 200))
def test_psnr_and_ssim_agree_with_scikit_image(height, width, noise):
    rng = np.random.default_rng(noise)
    first = rng.integers(0, 256, (height, width, 3), np.uint8)
    second = (first + rng.normal(0, noise, first.shape)).clip(0, 255).astype(np.uint8)
    pair = Image.fromarray(first), Image.fromarray(second)
    assert psnr(*pair) == pytest.approx(peak_signal_noise_ratio(first, second), abs=1e-3)
    wang = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 2}
    assert ssim(*pair) == pytest.approx(structural_similarity(first, second, **wang), abs=1e-4)


def test_identical_images_have_finite_scores_even_when_tiny():
    image = Image.effect_noise((8, 8), 50)
    assert (psnr(image, image), ssim(image, image)) == (IDENTICAL_PSNR, pytest.approx(1))


@pytest.mark.hub
def test_the_perceptual_distance_grows_with_the_change():
    try:
        distance = Perceptual()
    except BytefusionError as error:
        pytest.skip(str(error))
    (heart,), (ring,) = stock_images(steps=20), stock_images("a green ring on black", steps=20)
    same, soft, other = (
        distance(heart, x) for x in (heart, heart.filter(ImageFilter.SMOOTH), ring)
    )
    assert same < 1e-6 < soft < other


def test_another_kind_of_model_is_refused():
    with pytest.raises(BytefusionError, match="Cannot load"):
        Perceptual(DEMO / "text_encoder")
