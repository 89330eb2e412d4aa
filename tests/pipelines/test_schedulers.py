import pytest

from bytefusion import BytefusionError
from bytefusion.models.opening import open_checkpoint
from bytefusion.pipelines.schedulers import make_scheduler, sampler_name, spread_scheduler

CONFIG = open_checkpoint("demo").configs["scheduler"]


@pytest.mark.parametrize("own", ["EulerDiscreteScheduler", "SchedulerOfAMissingPackage"])
@pytest.mark.parametrize("steps", [1, 4])
def test_calibration_starts_at_the_noisiest_timestep(own, steps):
    assert spread_scheduler(CONFIG | {"_class_name": own}, steps).timesteps[0] == 999


def test_a_model_on_another_noise_schedule_keeps_its_own_scheduler():
    with pytest.raises(BytefusionError, match="EDM noise schedule"):
        make_scheduler({"_class_name": "EDMDPMSolverMultistepScheduler"}, "Euler", 5)


def test_latents_are_not_clipped_when_the_config_is_silent():
    silent = {key: value for key, value in CONFIG.items() if key != "clip_sample"}
    assert not make_scheduler(silent, "DDIM", 5).config.clip_sample


@pytest.mark.parametrize(
    ("ours", "webui"),
    [("eulera", "Euler a"), ("dpmpp_2m", "DPM++ 2M"), ("DPM++2M-Karras", "DPM++ 2M Karras")],
)
def test_pngs_name_the_sampler_as_webui_does(ours, webui):
    assert sampler_name(make_scheduler(CONFIG, ours, 5)) == webui


def test_a_scheduler_that_would_drop_zero_terminal_snr_is_refused():
    with pytest.raises(BytefusionError, match="zero terminal SNR"):
        make_scheduler({**CONFIG, "rescale_betas_zero_snr": True}, "PNDM", 10)
