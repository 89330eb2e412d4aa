"""Reading and merging LoRAs."""

import json
import re
import subprocess
import sys

import pytest
import torch
from diffusers import UNet2DConditionModel
from peft import LoHaConfig, LoKrConfig, LoraConfig, get_peft_model
from transformers import CLIPTextModel, CLIPTextModelWithProjection

from adapters import KOHYA, assert_adds, kohya, load_weights, named, pairs, stock, write
from bytefusion import BytefusionError
from bytefusion.engines.devices import CPU
from bytefusion.models.checkpoint import DEMO
from bytefusion.models.components import Shapes, components_of
from bytefusion.models.lora import with_loras
from bytefusion.models.modules import TorchModule
from bytefusion.models.opening import open_checkpoint
from oracle import relative_error

PLAIN = open_checkpoint("demo")
TO_Q = "mid_block.attentions.0.transformer_blocks.0.attn1.to_q"
ONE = pairs("unet", TO_Q)
STEM = f"lora_unet_{TO_Q.replace('.', '_')}"
# Written out from the demo UNet's layout, which is SDXL's.
SGM = {
    "input_blocks.0.0": "conv_in",
    "input_blocks.1.0.in_layers.2": "down_blocks.0.resnets.0.conv1",
    "input_blocks.2.0.emb_layers.1": "down_blocks.0.resnets.1.time_emb_proj",
    "input_blocks.3.0.op": "down_blocks.0.downsamplers.0.conv",
    "input_blocks.4.0.skip_connection": "down_blocks.1.resnets.0.conv_shortcut",
    "input_blocks.8.1.proj_in": "down_blocks.2.attentions.1.proj_in",
    "middle_block.1.transformer_blocks.0.attn1.to_q": TO_Q,
    "middle_block.2.out_layers.3": "mid_block.resnets.1.conv2",
    "output_blocks.2.2.conv": "up_blocks.0.upsamplers.0.conv",
    "output_blocks.5.1.transformer_blocks.0.ff.net.2": (
        "up_blocks.1.attentions.2.transformer_blocks.0.ff.net.2"
    ),
    "label_emb.0.2": "add_embedding.linear_2",
    "time_embed.0": "time_embedding.linear_1",
    "out.2": "conv_out",
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "lora.safetensors"


@pytest.mark.parametrize("network", KOHYA)
def test_every_layer_takes_diffusers_names_and_kohyas(file, network):
    layers = pairs(network, "")
    assert_adds([[str(write(file, named(f"{network}.", layers))), -0.7]], network, layers, -0.7)
    assert_adds((write(file, kohya(network, layers, alpha=2)), 3), network, layers, 1.5)
    assert [name for name, part in with_loras(PLAIN, file).parts.items() if part.loras] == [network]


def test_kohyas_original_block_names_may_stand_beside_diffusers(file):
    every, other = pairs("unet", ""), "up_blocks.2.resnets.0.conv1"
    names = SGM | {other: other}
    write(file, kohya("unet", {name: every[module] for name, module in names.items()}, alpha=1))
    assert_adds(file, "unet", {module: every[module] for module in names.values()}, 0.25)


@pytest.mark.parametrize("prefix", ["", "unet."])
def test_old_attention_processor_names(file, prefix):
    layers, tensors = pairs("unet"), {}
    for module, (down, up) in layers.items():
        stem = prefix + re.sub(r"(to_[a-z]+)(\.0)?$", r"processor.\1_lora", module)
        tensors |= {f"{stem}.down.weight": down, f"{stem}.up.weight": up}
    assert_adds(write(file, tensors), "unet", layers, 1)


def test_alphas_in_diffusers_metadata_are_read_as_it_reads_them(tmp_path):
    layers = pairs("unet", "mid_block.*to_q") | pairs("unet", "mid_block.*to_v", rank=2)
    text = pairs("text_encoder_2", "q_proj")
    own = {"r": 4, "lora_alpha": 3, "use_rslora": True, "target_modules": list(layers)}
    own |= {"rank_pattern": {"to_v": 2}, "alpha_pattern": {"attn2.to_[qv]": 7}}
    with stock() as pipe:
        pipe.save_lora_weights(
            tmp_path,
            unet_lora_layers=named("", layers),
            text_encoder_2_lora_layers=named("", text),
            unet_lora_adapter_metadata=own,
            text_encoder_2_lora_adapter_metadata={
                "r": 4,
                "lora_alpha": 12,
                "target_modules": ["q_proj"],
            },
        )
    assert_adds(tmp_path, "text_encoder_2", text, 3)
    merged = load_weights([(tmp_path, 0.5)])
    with stock((tmp_path / "pytorch_lora_weights.safetensors", 0.5)) as pipe:
        for module in layers:
            layer = pipe.unet.get_submodule(module)
            expected = layer.weight + layer.get_delta_weight("lora0")
            assert relative_error(merged[f"{module}.weight"], expected) < 1e-6


@pytest.mark.parametrize(
    ("network", "kind", "config_class", "options"),
    [
        (
            "unet",
            UNet2DConditionModel,
            LoraConfig,
            {"use_dora": True, "alpha_pattern": {"conv1": 1}},
        ),
        ("unet", UNet2DConditionModel, LoHaConfig, {"use_effective_conv2d": True}),
        ("unet", UNet2DConditionModel, LoKrConfig, {"rank_pattern": {"to_k": 16}}),
        (
            "text_encoder",
            CLIPTextModel,
            LoraConfig,
            {"use_rslora": True, "rank_pattern": {"fc1": 2}},
        ),
        ("text_encoder_2", CLIPTextModelWithProjection, LoraConfig, {}),
    ],
)
@torch.no_grad()
def test_a_peft_folder_merges_as_peft_does(tmp_path, network, kind, config_class, options):
    torch.manual_seed(0)
    layers = r"mid_block.*(to_k|conv1)|.*(q_proj|fc1)"
    alpha = {"lora_alpha" if config_class is LoraConfig else "alpha": 6}
    config = config_class(r=4, target_modules=layers, **alpha, **options)
    model = get_peft_model(kind.from_pretrained(DEMO / network, dtype=torch.float32), config)
    for parameter in filter(lambda x: x.requires_grad, model.parameters()):
        parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path)
    merged = load_weights(tmp_path, network)
    for name, expected in model.merge_and_unload().state_dict().items():
        assert torch.allclose(merged[name].float(), expected, atol=1e-5), name
    (tmp_path / "adapter_config.json").unlink()
    with pytest.raises(BytefusionError, match=r"keeps its alpha in adapter_config\.json"):
        with_loras(PLAIN, tmp_path)


def test_a_doras_weight_blends_from_the_model_to_its_full_effect(file):
    write(file, kohya("unet", ONE) | {f"{STEM}.dora_scale": torch.full((96, 1), 2.0)})
    none, half, full = (load_weights([(file, x)])[f"{TO_Q}.weight"].float() for x in (0, 0.5, 1))
    assert torch.allclose(full.norm(dim=1), torch.tensor(2.0))
    assert torch.allclose(half, (none + full) / 2, atol=1e-6)


def test_only_parts_that_change_are_marked(file, caplog):
    untrained = named("text_encoder.", pairs("text_encoder", size=0))
    parts = with_loras(PLAIN, write(file, named("unet.", ONE) | untrained)).parts
    assert [name for name, part in parts.items() if part.loras] == ["unet"]
    assert with_loras(PLAIN, [(file, 0)]) == with_loras(PLAIN, write(file, untrained)) == PLAIN
    assert "has no effect" in caplog.text


def test_a_streamed_module_merges_without_holding_a_copy(file):
    vectors = {
        "unet.conv_in.diff_b": torch.full((32,), 0.3),
        "unet.conv_norm_out.w_norm": torch.full((32,), 0.2),
    }
    write(file, named("unet.", pairs("unet", "")) | vectors)
    unet = components_of(with_loras(PLAIN, file))["unet"]
    streamed, held = (TorchModule(unet, torch.float32, CPU, streamed) for streamed in (True, False))
    inputs = {name: torch.randn(unet.shape(name, Shapes(1, 8, 8))) for name in unet.inputs}
    assert relative_error(streamed(inputs)["prediction"], held(inputs)["prediction"]) < 1e-5
    assert {x.dtype for x in streamed.module.parameters()} == {torch.float16}
    # Calibration reads weights outside any call.
    assert streamed.module.conv_in.weight.equal(held.module.conv_in.weight)


def test_calibration_observes_a_streamed_module_with_its_loras(file):
    from bytefusion.calibration.observe import Observer

    layers = pairs("unet", "mid_block", size=1)
    write(file, named("unet.", layers) | {"unet.conv_in.diff_b": torch.ones(32)})
    unet = components_of(with_loras(PLAIN, file))["unet"]
    inputs = {name: torch.randn(unet.shape(name, Shapes(1, 8, 8))) for name in unet.inputs}

    def observe_layer(is_streamed):
        engine = TorchModule(unet, torch.float32, CPU, is_streamed)
        statistics = Observer(engine.module, "UNet", {}).watch(lambda: engine(inputs), range(1))
        return statistics.layers[TO_Q]

    actual, expected = observe_layer(True), observe_layer(False)
    assert relative_error(actual.bounds, expected.bounds) < 1e-4
    assert actual.weight_amax.equal(expected.weight_amax)


def _pair(stem, inputs=96, outputs=96):
    return {
        f"{stem}.lora_down.weight": torch.ones(4, inputs),
        f"{stem}.lora_up.weight": torch.ones(outputs, 4),
    }


GOOD, X = kohya("unet", ONE), torch.ones(4, 4)
REFUSED = {
    "match nothing in this model's unet: lora_unet_mid_block_nowhere": (
        GOOD | _pair("lora_unet_mid_block_nowhere")
    ),
    "unet: lora_unet_middle_block_9_x": GOOD | _pair("lora_unet_middle_block_9_x"),
    "match nothing: vae.conv_in": GOOD | {"vae.conv_in.weight": X},
    r"unet: .*diff_b\. It has no .*to_q_bias": GOOD | {f"{STEM}.diff_b": torch.ones(96)},
    "match nothing: .*lora_B.bias": named("unet.", ONE) | {f"unet.{TO_Q}.lora_B.bias": X},
    "twice, as lora_unet_mid_block.* and unet.mid_block": GOOD | named("unet.", ONE),
    "twice, as .*mid_block.* and .*middle_block": (
        GOOD | _pair("lora_unet_middle_block_1_transformer_blocks_0_attn1_to_q")
    ),
    "unet: other.mid_block": named("unet.", ONE) | named("other.", ONE),
    "is for text_encoder or text_encoder_2": (
        named("", pairs("text_encoder", "q_proj"))
        | kohya("text_encoder", pairs("text_encoder", "fc"))
    ),
    r"is \[96, 96\], not \[96, 64\]": _pair(STEM, inputs=64),
    "not that layer's up matrix": {f"{STEM}.lora_down.weight": X},
    "shapes are inconsistent": GOOD | {f"{STEM}.lora_up.weight": torch.ones(96, 3)},
    "alpha in .* holds NaN": GOOD | {f"{STEM}.alpha": torch.tensor(torch.nan)},
    "lora_up.weight in .* or infinity": GOOD | {f"{STEM}.lora_up.weight": torch.ones(96, 4) / 0},
    "has 95 norms for axis 1": GOOD | {f"{STEM}.dora_scale": torch.ones(1, 95)},
    "not that layer's hada_w1_b matrix": {f"{STEM}.hada_w1_a": X},
    "mixes factorizations": GOOD | {f"{STEM}.diff": torch.ones(96, 96)},
    r"not \[16, 16\]": {f"{STEM}.lokr_w1": X, f"{STEM}.lokr_w2": X},
    "alpha is not a scalar": GOOD | {f"{STEM}.alpha": X},
    "no floating-point values": {f"{STEM}.diff": torch.ones(96, 96, dtype=torch.int8)},
    "T-LoRA": {f"{STEM}.lambda_layer": X},
    "OFTv2": {f"{STEM}.oft_R.weight": X},
    "not a LoRA: it holds bundle_emb": {"bundle_emb.subject.clip_l": X},
    "LoRA for FLUX": _pair("lora_unet_double_blocks_0_img_attn_proj"),
    "Stable Diffusion 1.5": _pair(STEM.replace("attn1_to_q", "attn2_to_k"), inputs=768),
    "whole checkpoint": {"model.diffusion_model.out.2.weight": X},
    "not a LoRA: it holds clip_g": {"clip_g": X},
    "not a LoRA: it holds no tensors": {},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_file_that_cannot_be_applied_is_refused_even_at_weight_0(file, message):
    with pytest.raises(BytefusionError, match=message):
        with_loras(PLAIN, [(write(file, REFUSED[message]), 0)])


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("{", "damaged lora_adapter_metadata"),
        (json.dumps({"unet.lora_alpha": "8"}), "lora_alpha or alpha_pattern"),
        (json.dumps({"unet.init_lora_weights": "pissa"}), "from a pissa start"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(file, header, message):
    with pytest.raises(BytefusionError, match=message):
        with_loras(PLAIN, write(file, named("unet.", ONE), {"lora_adapter_metadata": header}))


def test_bad_places_and_weights_are_refused(file, tmp_path):
    def refused(loras, message):
        with pytest.raises(BytefusionError, match=message):
            with_loras(PLAIN, loras)

    refused(file, "There is no LoRA at")
    refused(tmp_path, r"holds no \.safetensors file")
    torch.save(GOOD, pickled := tmp_path / "pytorch_lora_weights.bin")
    refused(tmp_path, "is a pickle")
    refused(pickled.rename(file), "is a pickle")
    write(write(file, GOOD).with_stem("other"), GOOD)
    refused(tmp_path, r"holds lora\.safetensors and 1 more")
    for weight in (torch.nan, torch.inf, "0.5", True, None):
        refused([(file, weight)], "Give a number")
    for loras in (3, [(file, 1, 2)], {file: 1}, ""):
        refused(loras, "A LoRA is a path")


def test_reading_one_needs_no_peft_and_no_model_code(file):
    code = (
        "import sys; sys.modules['peft'] = None\n"
        "from bytefusion.models import lora, opening\n"
        "assert lora.with_loras(opening.open_checkpoint('demo'), sys.argv[1]).parts['unet'].loras\n"
        "assert not {'diffusers.loaders.lora_pipeline', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, write(file, GOOD)], check=True)
