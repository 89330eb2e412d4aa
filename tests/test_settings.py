"""The limits of image settings."""

import pytest
from PIL import Image

from bytefusion import BytefusionError
from bytefusion.models.opening import open_checkpoint


@pytest.mark.parametrize(
    ("accepted", "rejected", "message"),
    [
        ({"height": 8, "width": 8192}, {"width": 524288}, "--width .* from 8 to 8,192"),
        ({"height": 8192, "width": 512}, {"height": 8200}, "--height .* from 8 to 8,192"),
        ({"guidance_scale": 100}, {"guidance_scale": 1e30}, "--guidance-scale .* from 0 to 100"),
    ],
)
def test_values_past_a_limit_are_rejected(accepted, rejected, message):
    checkpoint = open_checkpoint("demo")
    assert checkpoint.image_settings(**accepted).as_json().items() >= accepted.items()
    with pytest.raises(BytefusionError, match=message):
        checkpoint.image_settings(**accepted | rejected)


def test_default_size_of_a_panorama_is_scaled_to_the_side_limit():
    settings = open_checkpoint("demo").image_settings(input_image=Image.new("RGB", (16384, 128)))
    assert (settings.width, settings.height) == (8192, 64)
