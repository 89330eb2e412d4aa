import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bytefusion import BytefusionError, compare
from bytefusion.models.opening import open_checkpoint
from bytefusion.pipelines.denoise import solve
from bytefusion.pipelines.fast import Shortcut, gram_of, place_calls, step_responses
from bytefusion.pipelines.schedulers import Leg, make_scheduler
from bytefusion.pipelines.start import Start
from bytefusion.settings import SCHEDULERS
from oracle import PROMPT, assert_alike, psnr

NOISY = {"EulerA", "DDPM", "LCM", "TCD"}


@pytest.fixture
def pipe(demo):
    return demo(backend="openvino", precision="fp32")


def unet_calls(result):
    return result.latency.modules[2].calls


@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=500), st.data())
def test_exactly_the_calls_asked_for_are_placed(errors, data):
    steps = len(errors) + 2
    calls = data.draw(st.integers(3, steps))
    placed = place_calls(errors, calls)
    assert len(placed) == calls
    assert {0, 1, steps - 1} <= placed <= set(range(steps))


def test_calls_go_where_the_errors_are():
    placed = place_calls([27] * 40 + [1] * 40, 22)  # so three times as dense at first
    assert sum(2 <= step < 42 for step in placed) == pytest.approx(15, abs=1)


@pytest.mark.parametrize("name", sorted(SCHEDULERS.keys() - NOISY))
def test_predictions_that_can_be_interpolated_lose_nothing(name):
    config = open_checkpoint("demo").configs["scheduler"]

    def final_latents(shortcut):
        scheduler = make_scheduler(config, name, 20)
        times = scheduler.timesteps.view(-1, 1, 1, 1, 1) / 1000
        start = Start(torch.ones(1, 1, 1, 1) * scheduler.init_noise_sigma)
        steps = solve(Leg.whole(scheduler), lambda i, _: 1 - 3 * times[i] ** 2, start, [], shortcut)
        return list(steps)[-1][0].item()

    responses = step_responses(Leg.whole(make_scheduler(config, name, 20)))
    calls = frozenset({0, 1, 6, 12, len(responses) - 1})
    times = make_scheduler(config, name, 20).timesteps[:, None].double() / 1000
    whole, gram = final_latents(None), gram_of(times ** torch.arange(3))  # any parabola
    assert final_latents(Shortcut(calls, gram, responses)) == pytest.approx(whole, abs=1e-4)
    assert final_latents(Shortcut(calls, gram, 0 * responses)) != pytest.approx(whole, abs=3e-4)


def test_fast_is_closer_to_30_steps_than_12_plain_ones(pipe):
    whole, fast, plain = (
        pipe(PROMPT, batch_count=4, **options)
        for options in ({"steps": 30}, {"steps": 30, "fast": True}, {"steps": 12})
    )
    assert unet_calls(fast) == unet_calls(plain) == 48
    ours, theirs = (sum(map(psnr, whole.images, run.images)) / 4 for run in (fast, plain))
    assert ours > max(40, theirs + 3)
    assert "Fast calls: 12" in fast.images[0].info["parameters"]


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_every_scheduler_is_helped_or_says_why_not(pipe, scheduler, caplog):
    whole, fast = (pipe(PROMPT, steps=14, scheduler=scheduler, fast_calls=n) for n in (None, 9))
    assert unet_calls(fast) == (14 if scheduler in NOISY else 9)
    assert ("adds noise at each step" in caplog.text) == (scheduler in NOISY)
    assert_alike(fast.images, whole.images, 100 if scheduler in NOISY else 30)


def test_few_steps_are_all_computed_with_a_warning(pipe, caplog):
    assert unet_calls(pipe(PROMPT, steps=4, fast=True)) == 4
    assert "fewer than 10 steps" in caplog.text


def test_the_steps_are_found_once_for_every_budget_guidance_and_batch(pipe):
    first = pipe(PROMPT, steps=11, fast_calls=5)
    other = pipe(PROMPT, steps=11, fast_calls=7, guidance_scale=3)
    batch = pipe(PROMPT, steps=11, fast_calls=5, batch_size=2)
    assert ["fast" in run.latency.setup_ms for run in (first, other, batch)] == [True, False, False]
    assert_alike(batch.images[:1], first.images, 50)


def test_compare_keeps_its_reference_whole():
    options = {"perceptual_model": None, "device": "cpu", "steps": 11, "fast": True}
    found = compare("demo", ["fp32"], [PROMPT], reference="fp32", **options)
    assert (unet_calls(found.reference), unet_calls(*found.configurations)) == (11, 6)
    assert found.configurations[0].name == "FP32, 6 calls"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fast_calls": 2}, "from 3 to 20"),
        ({"fast_calls": 21}, "from 3 to 20"),
        ({"fast_calls": 3, "steps": 2}, "3 steps or more"),
        ({"fast": 12}, "True or False"),
    ],
)
def test_impossible_budgets_are_refused(pipe, options, cause):
    with pytest.raises(BytefusionError, match=cause):
        pipe(PROMPT, **options)
