import re
import sys
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

from bytefusion import BytefusionError, Pipeline
from bytefusion.engines import registry
from bytefusion.engines.pytorch import PyTorch
from bytefusion.models.components import Shapes
from bytefusion.pipelines.stages import Stages
from bytefusion.settings import BuildSettings
from bytefusion.workflows.scores import psnr
from oracle import PROMPT


def chosen(**options):
    return registry.choose(BuildSettings(**options), building=True, running=True)[0]


def test_auto_takes_openvino_on_a_cpu():
    assert chosen(device="cpu") == chosen(device="cpu", precision="int8") == "openvino"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "tensorrt"}, r"pip install tensorrt \(bytefusion's \[tensorrt\] extra\)"),
        ({"backend": "onnxruntime", "precision": "bf16"}, "does not run BF16"),
        ({"backend": "torch", "device": "cuda:99"}, "GPU|there is no cuda:99"),
        ({"backend": "openvino", "device": "cuda"}, "runs on the CPU"),
        ({"backend": "openvino", "target": "sm89"}, "--backend tensorrt-rtx"),
        ({"backend": "tensorrt-rtx", "target": "4090"}, "such as sm89"),
        ({"backend": "torch", "optimization_level": 0}, "Leave out --optimization-level"),
        ({"device": "cpu", "optimization_level": 3}, "openvino: it has no builder optimization"),
        ({"backend": "vulkan"}, "Choose auto, .*openvino"),
        ({"device": "gpu"}, "not cpu, cuda or cuda:N"),
    ],
)
def test_a_named_back_end_is_never_replaced(monkeypatch, options, message):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(BytefusionError, match=message):
        chosen(**options)


def test_a_checkout_that_is_not_installed_finds_the_same_back_ends(monkeypatch):
    installed = {name: point.value for name, point in registry.registered().items()}
    monkeypatch.setattr(registry, "entry_points", lambda group: [])
    assert {name: point.value for name, point in registry.registered().items()} == installed


def test_an_openvino_engine_whose_kernels_cannot_be_listed_is_kept(monkeypatch, tmp_path, caplog):
    def fail_to_list(*_):
        raise KeyError("runtimePrecision")

    monkeypatch.setattr("bytefusion.engines.openvino.listing_of", fail_to_list)
    stages = Stages("demo", BuildSettings(backend="openvino", engine_dir=tmp_path))
    assert stages.engine("text_encoder", Shapes()).bytes > 0
    assert "kernels could not be listed (KeyError: 'runtimePrecision')" in caplog.text


class Swapped(PyTorch):
    """A third party's back end, with a fault in its decoder."""

    def load(self, job, folder):
        engine = super().load(job, folder)
        if job.component.name != "vae_decoder":
            return engine
        return lambda inputs: {"image": engine(inputs)["image"].flip(1)}


def test_a_plug_in_is_found_and_held_to_the_reference(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "plug_in", sys.modules[__name__])
    point = EntryPoint("swapped", "plug_in:Swapped", registry.GROUP)
    monkeypatch.setattr(registry, "entry_points", lambda group: [point])
    with pytest.raises(BytefusionError, match="VAE-Dec in FP32 differs from PyTorch"):
        Pipeline.load("demo", backend="swapped", precision="fp32", engine_dir=tmp_path)(PROMPT)
    assert [p.name[:4] for p in sorted(tmp_path.glob("[!.]*"))] == ["text", "text", "unet"]


def test_the_documented_back_end_draws(monkeypatch, tmp_path, demo):
    page = Path(__file__).parents[2] / "docs" / "adding-a-back-end.md"
    (tmp_path / "my_package.py").write_text(
        re.findall(r"(?s)```python\n(.*?)```", page.read_text())[0]
    )
    wanted = demo(backend="torch", precision="fp32")(PROMPT, steps=2).images[0]
    monkeypatch.syspath_prepend(tmp_path)
    point = EntryPoint("mine", "my_package:Mine", registry.GROUP)
    monkeypatch.setattr(registry, "entry_points", lambda group: [point])
    assert psnr(wanted, Pipeline.load("demo", backend="mine")(PROMPT, steps=2).images[0]) > 50


def test_a_cluster_knows_which_back_ends_take_a_gpu():
    names = ["auto", "tensorrt", "torch", "onnxruntime", "openvino"]
    assert [n for n in names if not registry.wants_gpu(BuildSettings(backend=n))] == ["openvino"]
    assert not registry.wants_gpu(BuildSettings(device="cpu"))
