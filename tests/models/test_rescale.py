from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.vae import decibels, in_fp16
from bytefusion.calibration.pictures import dead_leaves
from bytefusion.engines.devices import CPU
from bytefusion.models.components import Shapes, components_of
from bytefusion.models.modules import TorchModule
from bytefusion.models.opening import open_checkpoint
from bytefusion.models.rescale import FP16_LARGEST, MARGIN, divisor_for
from bytefusion.pipelines.stages import Stages
from bytefusion.settings import BuildSettings
from oracle import relative_error


@pytest.mark.parametrize("name", ["vae_encoder", "vae_decoder"])
def test_the_rescaling_changes_nothing_in_fp32(name):
    plain = components_of(open_checkpoint("demo"))[name]
    inputs = {key: torch.randn(plain.shape(key, Shapes(1, 5, 6))) for key in plain.inputs}
    before, after = (
        TorchModule(component, torch.float32, CPU)(inputs)
        for component in (plain, replace(plain, stream_divisor=256))
    )
    assert max(map(relative_error, after.values(), before.values())) < 1e-5


@given(st.floats(0, 1e12))
def test_the_divisor_is_the_least_power_of_two_that_leaves_the_margin(peak):
    divisor = divisor_for(peak)
    assert divisor.bit_count() == 1
    assert peak * MARGIN / divisor <= FP16_LARGEST * 1.000001
    assert divisor == 1 or peak * MARGIN / divisor > FP16_LARGEST / 2


@pytest.mark.hub
def test_the_real_vae_needs_the_rescaling_and_then_holds_in_fp16(real_vae):
    stages = Stages(real_vae, BuildSettings(backend="torch", device="cpu", precision="fp16"))
    decoder = stages.components["vae_decoder"]
    encode = in_fp16(stages.fitted("vae_encoder"))
    latents = {"latents": encode({"image": dead_leaves(96, 11)})["mean"]}
    expected = TorchModule(decoder, torch.float32, CPU)(latents)["image"]
    assert in_fp16(decoder)(latents)["image"].isnan().any()
    assert decibels(expected, in_fp16(stages.fitted("vae_decoder"))(latents)["image"]) > 55
