"""How statistics files are matched to a model, by `--statistics` and by `calibrate --output`."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import save_file

from bytefusion import BytefusionError
from bytefusion.calibration.statistics import Statistics
from bytefusion.pipelines.stages import Stages
from bytefusion.settings import BuildSettings
from oracle import scale_weights

# The digests of the demo model in the statistics files of the first release.
RELEASED_SOURCE = {
    "unet": "6252d97f37ad5528",
    "vae": "659234f57f368a75",
    "scheduler": "226b1352280fdd84",
}


def write_header(path, source):
    """Write a statistics file with no layers."""
    save_file({}, path, {"bytefusion.statistics": json.dumps({"format": 1, "source": source})})
    return path


@pytest.fixture
def released_file(tmp_path):
    return write_header(tmp_path / "released.safetensors", RELEASED_SOURCE)


def create_stages(model="demo", **options):
    return Stages(model, BuildSettings(backend="torch", device="cpu", precision="int8", **options))


def test_released_statistics_match_their_model_without_a_warning(released_file, caplog):
    assert create_stages(statistics=released_file).statistics_file() == released_file
    assert not caplog.text


def test_statistics_of_another_vae_are_used_with_a_warning(released_file, model, caplog):
    scale_weights(model, "vae", {"decoder.conv_out.bias": 2})
    assert create_stages(statistics=released_file, vae=model).statistics_file() == released_file
    assert "calibrated with another VAE than" in caplog.text


def test_statistics_of_another_scheduler_are_used_with_a_warning(released_file, caplog):
    stages = create_stages(statistics=released_file, prediction_type="epsilon")
    assert stages.statistics_file() == released_file
    assert "calibrated with another scheduler config or prediction type than" in caplog.text


def test_calibration_options_are_rejected_only_if_nothing_is_calibrated(
    released_file, companion, tmp_path
):
    options = {"calibration_size": 3, "controlnet": companion("controlnet")}
    stages = create_stages(statistics=released_file, **options)
    assert len(stages.effort.prompts) == 3
    controlnet_file = write_header(tmp_path / "controlnet", {"unet": stages.digest("controlnet")})
    with pytest.raises(BytefusionError, match="cannot be combined with --calibration-size"):
        create_stages(statistics=[released_file, controlnet_file], **options)
    with pytest.raises(BytefusionError, match="cannot be combined with --calibration-size"):
        create_stages(statistics=released_file, calibration_size=3)


def test_calibrate_replaces_the_same_models_statistics(cli, released_file, statistics_file):
    result = cli("calibrate", "--model", "demo", "--device", "cpu", "--output", released_file)
    assert result.exit_code == 0
    assert Statistics.source_of(released_file) == Statistics.source_of(statistics_file)


@pytest.mark.parametrize("name", ["out.safetensors", "out-controlnet.safetensors"])
def test_calibrate_keeps_another_models_statistics(cli, companion, name):
    content = write_header(Path(name), {"unet": "0" * 16}).read_bytes()
    arguments = ["--model", "demo", "--controlnet", companion("controlnet"), "--cache-dir", "cache"]
    result = cli("calibrate", *arguments, "--output", "out.safetensors")
    assert f"would overwrite {name}, which holds the statistics of another model" in result.output
    assert Path(name).read_bytes() == content
    assert not Path("cache/statistics").exists()


def test_calibrate_keeps_statistics_that_it_cannot_read(cli, released_file):
    path = Path(shutil.copy(released_file, "cut.safetensors"))
    path.write_bytes(content := path.read_bytes()[:-20])
    assert "damaged" in cli("calibrate", "--model", "demo", "--output", path).output
    assert path.read_bytes() == content
