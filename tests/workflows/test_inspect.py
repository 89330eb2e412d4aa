import json
import shlex

import pytest

from bytefusion import BytefusionError, inspect
from bytefusion.engines.openvino import OpenVINO
from bytefusion.engines.protocol import Unavailable
from bytefusion.precision import Precision


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "openvino", "precision": "fp32"},
        {"backend": "openvino", "precision": "int8"},
        {"backend": "onnxruntime", "precision": "int8", "components": "unet"},
    ],
    ids=lambda options: "-".join(options.values()),
)
def test_a_healthy_engine_has_every_layer_as_asked_and_no_alarm(options, caplog):
    found = inspect("demo", device="cpu", **options)
    layers = [layer for own in found.components.values() for layer in own.layers]
    assert [layer.name for layer in layers if layer.compiled is not layer.asked] == []
    unet = found.components["unet"]
    assert len(unet.layers) == 264 + 34
    assert 4e6 < unet.weight_bytes < 25e6
    if options["precision"] == "int8":
        assert unet.share(x for x in unet.layers if x.compiled is Precision.INT8) > 0.7
        assert all(x.reason for x in unet.layers if not x.asked.quantized)
    assert not found.findings
    assert "slower" not in caplog.text


def test_arithmetic_and_lengths_follow_the_size():
    options = {"backend": "onnxruntime", "device": "cpu", "height": 120, "width": 256}
    found = inspect("demo", components="unet", batch_size=3, **options)
    layers = {layer.name: layer for layer in found.components["unet"].layers}
    assert layers["conv_in"].products == 6 * 15 * 32 * 32 * 4 * 9
    cross = layers["down_blocks.1.attentions.0.transformer_blocks.0.attn2"]
    assert vars(cross.attention) == {"queries": 8 * 16, "keys": 77, "head_size": 32, "fused": False}
    assert cross.products == 2 * 6 * 128 * 77 * 64


def test_int8_attention_past_512_tokens_is_named_with_its_fix(cli, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    size = ["--height", 512, "--width", 320, "--engine-dir", "it's $here"]
    forced = ["--target", "sm89", "--int8", "--quant-level", 4, "--mha-max-seq-len", 4096, *size]
    shown = ["--component", "unet", "--report", "r.json"]
    result = cli("inspect", *forced, *shown, "--layers")
    assert "Warning: UNet may be slower than float: 5 of 34 attentions" in result.output
    assert result.output.count("not fused: 640 tokens is past INT8's limit of 512") == 5
    report = json.loads((tmp_path / "r.json").read_text())
    unet, (finding,) = report["components"]["unet"], report["findings"]
    (listed,) = tmp_path.glob("it's $here/unet-*/kernels.txt")
    assert report["kernels"] == {"unet": listed.read_text().count("\n")}
    assert unet["weight_bytes"] > 4e6 and unet["scratch_bytes"] > 1e5
    assert all(layer["compiled"] == layer["asked"] for layer in unet["layers"])

    kept = ["--model", "demo", "--target", "sm89", "--int8", "--quant-level", "4"]
    kept += ["--engine-dir", "it's $here", "--height", "512", "--width", "320"]
    _, verb, *fix = shlex.split(finding["fix"])
    assert (verb, sorted(fix)) == ("build", sorted(kept))


@pytest.mark.parametrize("command", ["inspect", "profile"])
def test_a_back_end_that_cannot_tell_says_so_before_any_work(cli, monkeypatch, tmp_path, command):
    monkeypatch.setattr(OpenVINO, "describes", False)
    result = cli(command, "--backend", "openvino", "--int8", "--cache-dir", "c")
    assert result.exit_code == 1
    assert "openvino back end cannot list its kernels" in result.output
    assert not list(tmp_path.glob("c/[es]*"))


def test_a_back_end_may_refuse_one_engine(monkeypatch):
    def refuse(*_):
        raise Unavailable("it was not compiled")

    monkeypatch.setattr(OpenVINO, "describe", refuse)
    with pytest.raises(
        BytefusionError, match=r"cannot list CLIP's kernels: it was not compiled\.$"
    ):
        inspect("demo", backend="openvino")


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"components": ["vae"]}, "vae_decoder, not 'vae'"), ({"steps": 3}, "'steps'")],
)
def test_a_wrong_option_is_named(options, cause):
    with pytest.raises(BytefusionError, match=cause):
        inspect("demo", **options)
