"""Messages about the NVIDIA driver, with NVML's answers simulated."""

import pynvml
import pytest

from bytefusion import BytefusionError
from bytefusion.engines import devices, driver, registry
from bytefusion.settings import BuildSettings

OUTDATED = "driver is 550.54.15, and {} is built for CUDA 13, which needs driver 580 or later"


@pytest.fixture
def install_driver(monkeypatch):
    """Simulates a CUDA 13 build of PyTorch that finds no GPU, and the driver that it is given."""

    def install(version, cuda_version):
        monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
        monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
        monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: version)
        monkeypatch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion_v2", lambda: cuda_version)

    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    driver.query_driver.cache_clear()
    yield install
    driver.query_driver.cache_clear()


def choose_backend(**options):
    return registry.choose(BuildSettings(**options), building=True, running=True)[0]


def test_cuda_with_an_outdated_driver_names_the_driver(install_driver):
    install_driver("550.54.15", 12040)
    with pytest.raises(BytefusionError, match=OUTDATED.format("PyTorch")):
        choose_backend(backend="torch", device="cuda")


@pytest.mark.parametrize(
    ("options", "expects_warning"),
    [
        ({}, True),
        ({"backend": "torch"}, True),
        ({"device": "cpu"}, False),
        ({"backend": "openvino"}, False),
    ],
)
def test_a_fallback_to_the_cpu_names_the_driver(install_driver, caplog, options, expects_warning):
    install_driver("550.54.15", 12040)
    choose_backend(**options)
    assert (OUTDATED.format("PyTorch") in caplog.text) == expects_warning


def test_a_current_driver_is_not_blamed(install_driver):
    install_driver("580.65.06", 13000)
    with pytest.raises(BytefusionError, match="no NVIDIA GPU was found"):
        choose_backend(backend="torch", device="cuda")


def test_no_driver_is_no_error(install_driver, monkeypatch):
    def fail_to_load():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", fail_to_load)
    assert devices.describe_driver_problem() is None


def test_tensorrt_can_need_a_newer_driver_than_pytorch(install_driver, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    install_driver("550.54.15", 12040)
    monkeypatch.setattr(devices, "require_device", lambda device: None)
    with pytest.raises(BytefusionError, match=OUTDATED.format("tensorrt_rtx")):
        choose_backend(backend="tensorrt-rtx")


def test_doctor_names_the_driver(install_driver, cli):
    install_driver("550.54.15", 12040)
    output = cli("doctor").output
    assert ["NVIDIA", "driver", "550.54.15"] in [line.split() for line in output.splitlines()]
    assert OUTDATED.format("PyTorch") in output
