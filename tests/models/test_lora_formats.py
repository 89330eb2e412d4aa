"""The key names and factorizations that kohya, OneTrainer, ComfyUI and LyCORIS write."""

import re
from dataclasses import replace
from itertools import cycle

import pytest
import torch
import torch.nn.functional as F
from diffusers.utils import convert_state_dict_to_kohya

import single_files
from adapters import KOHYA, assert_adds, kohya, load_weights, named, pairs, write
from bytefusion import BytefusionError, Pipeline
from bytefusion.graphs.export import export
from bytefusion.models.checkpoint import DEMO
from bytefusion.models.components import Shapes
from bytefusion.models.lora import with_loras
from bytefusion.models.opening import open_checkpoint
from bytefusion.models.tensor_names import map_ldm_modules
from bytefusion.pipelines.stages import Stages
from bytefusion.settings import BuildSettings
from oracle import relative_error

LINEAR = "mid_block.attentions.0.transformer_blocks.0.ff.net.2"  # (96, 384)
CONV = "down_blocks.1.resnets.0.conv1"  # (64, 32, 3, 3)
COMFYUI = {
    "unet": "diffusion_model.",
    "text_encoder": "text_encoders.clip_l.transformer.",
    "text_encoder_2": "text_encoders.clip_g.transformer.",
}
RANK = 4
ALPHA = 2.0
SCALE = ALPHA / RANK


@pytest.fixture
def path(tmp_path):
    return tmp_path / "lora.safetensors"


@pytest.fixture(scope="module")
def ldm_modules():
    """The LDM name of each UNet module, from the converter that diffusers reads back."""
    diffusers_names = single_files.read(DEMO / "unet")[0]
    ldm_names = single_files.denoiser(DEMO / "unet", prefix="")
    return {
        name.rpartition(".")[0]: ldm_name.rpartition(".")[0]
        for name, ldm_name in zip(diffusers_names, ldm_names, strict=True)
    }


@pytest.fixture(scope="module")
def base_weights():
    return load_weights(None)


def test_every_unet_module_has_its_ldm_name(ldm_modules, base_weights):
    assert map_ldm_modules(base_weights.shapes) == ldm_modules


@pytest.mark.parametrize("network", KOHYA)
def test_one_file_mixes_the_names_of_all_tools(path, ldm_modules, network):
    # The template of a key's module part, whether it is flattened, and whether it has LDM names.
    namings = [
        (f"{KOHYA[network]}_{{}}", True, True),
        (f"{KOHYA[network]}_{{}}", True, False),
        (f"{KOHYA[network]}__orig_mod_{{}}", True, True),
        (f"{COMFYUI[network]}{{}}", False, True),
        (f"{network}.{{}}", False, False),
        (f"{network}.module.{{}}", False, True),
    ]
    if network == "unet":
        namings += [("{}", False, True), ("lycoris_{}", True, False)]
        namings += [("model.diffusion_model.{}", False, True)]
    suffixes = [
        ("lora_down.weight", "lora_up.weight"),
        ("lora_A.weight", "lora_B.weight"),
        ("lora_A.default.weight", "lora_B.default.weight"),
        ("lora.down.weight", "lora.up.weight"),
        ("lora_linear_layer.down.weight", "lora_linear_layer.up.weight"),
    ]
    layers = pairs(network, "")
    tensors = {}
    for module, naming, suffix_pair in zip(layers, cycle(namings), cycle(suffixes), strict=False):
        template, is_flattened, has_ldm_names = naming
        name = ldm_modules.get(module, module) if has_ldm_names else module
        stem = template.format(name.replace(".", "_") if is_flattened else name)
        tensors[f"{stem}.alpha"] = torch.tensor(ALPHA)
        for suffix, matrix in zip(suffix_pair, layers[module], strict=True):
            tensors[f"{stem}.{suffix}"] = matrix
    assert_adds(write(path, tensors), network, layers, SCALE)


@pytest.mark.parametrize("network", KOHYA)
def test_diffusers_kohya_export_is_read(path, network):
    layers = pairs(network)
    write(path, convert_state_dict_to_kohya(named(f"{network}.", layers)))
    assert_adds(path, network, layers, 1)


def test_old_text_encoder_processor_names(path):
    layers = pairs("text_encoder")
    tensors = {}
    for module, (down, up) in layers.items():
        stem = "text_encoder." + re.sub(r"(\w+)_proj$", r"to_\1_lora", module)
        tensors |= {f"{stem}.down.weight": down, f"{stem}.up.weight": up}
    assert_adds(write(path, tensors), "text_encoder", layers, 1)


def test_update_to_clip_l_projection_is_accepted_without_effect(path):
    layers = pairs("text_encoder")
    unused = {"text_projection": (torch.ones(RANK, 32), torch.ones(32, RANK))}
    assert_adds(write(path, kohya("text_encoder", layers | unused)), "text_encoder", layers, 1)


# Each function takes a weight, and returns a layer's tensors by suffix and the expected weight.


def create_random(*shape):
    return 0.2 * torch.randn(shape)


def create_low_rank(shape):
    up = create_random(shape[0], RANK)
    down = create_random(RANK, shape[1:].numel())
    return up, down, (up @ down).view(shape)


def create_tucker(shape):
    """Return up as (rank, outputs), the core, down as (rank, inputs), and their product."""
    up, down = create_random(RANK, shape[0]), create_random(RANK, shape[1])
    core = create_random(RANK, RANK, *shape[2:])
    return up, core, down, torch.einsum("ao,ab...,bi->oi...", up, core, down)


def create_flattened_lora(weight):
    up, down, product = create_low_rank(weight.shape)
    return {"lora_up.weight": up, "lora_down.weight": down}, weight + SCALE * product


def create_tucker_locon(weight):
    up, core, down, product = create_tucker(weight.shape)
    tensors = {
        "lora_up.weight": up.T[..., None, None],
        "lora_mid.weight": core,
        "lora_down.weight": down[..., None, None],
    }
    return tensors, weight + SCALE * product


def create_loha(weight):
    tensors = {}
    tensors["hada_w1_a"], tensors["hada_w1_b"], first = create_low_rank(weight.shape)
    tensors["hada_w2_a"], tensors["hada_w2_b"], second = create_low_rank(weight.shape)
    return tensors, weight + SCALE * first * second


def create_tucker_loha(weight):
    tensors = {}
    difference = SCALE
    for index in (1, 2):
        up, core, down, product = create_tucker(weight.shape)
        tensors |= {f"hada_w{index}_a": up, f"hada_t{index}": core, f"hada_w{index}_b": down}
        difference = difference * product
    return tensors, weight + difference


def get_lokr_block_shape(weight):
    return torch.Size([len(weight) // 8, weight.shape[1] // 4, *weight.shape[2:]])


def tile_blocks(factors, block):
    return torch.cat([torch.cat([factor * block for factor in row], 1) for row in factors])


def create_full_lokr(weight):
    """Alpha does not scale it."""
    factors, block = create_random(8, 4), create_random(*get_lokr_block_shape(weight))
    return {"lokr_w1": factors, "lokr_w2": block}, weight + tile_blocks(factors, block)


def create_low_rank_lokr(weight):
    tensors = {}
    tensors["lokr_w1_a"], tensors["lokr_w1_b"], factors = create_low_rank(torch.Size([8, 4]))
    tensors["lokr_w2_a"], tensors["lokr_w2_b"], block = create_low_rank(
        get_lokr_block_shape(weight)
    )
    return tensors, weight + SCALE * tile_blocks(factors, block)


def create_tucker_lokr(weight):
    factors = create_random(8, 4)
    up, core, down, block = create_tucker(get_lokr_block_shape(weight))
    tensors = {"lokr_w1": factors, "lokr_w2_a": up, "lokr_t2": core, "lokr_w2_b": down}
    return tensors, weight + SCALE * tile_blocks(factors, block)


def create_glora(weight, up_index=1, down_index=2):
    a_up, a_down, a = create_low_rank(torch.Size([weight.shape[1]] * 2))
    b_up, b_down, b = create_low_rank(weight.shape)
    tensors = {f"a{up_index}.weight": a_up, f"a{down_index}.weight": a_down}
    tensors |= {f"b{up_index}.weight": b_up, f"b{down_index}.weight": b_down}
    return tensors, weight + SCALE * ((weight.movedim(1, -1) @ a).movedim(-1, 1) + b)


def create_early_glora(weight):
    return create_glora(weight, up_index=2, down_index=1)


def create_input_ia3(weight):
    scales = create_random(1, weight.shape[1], *[1] * (weight.ndim - 2))
    return {"weight": scales, "on_input": torch.tensor(1)}, weight * (1 + scales)


def create_output_ia3(weight):
    scales = create_random(len(weight))
    expected = (weight.movedim(0, -1) * (1 + scales)).movedim(-1, 0)
    return {"weight": scales, "on_input": torch.tensor(0)}, expected


def compute_cayley_matrix(blocks, max_norm=None):
    skew = torch.block_diag(*(blocks - blocks.mT))
    if max_norm:
        assert skew.norm() > max_norm
        skew *= max_norm / skew.norm()
    identity = torch.eye(len(skew))
    return (identity + skew) @ (identity - skew).inverse()


def create_constrained_oft(weight):
    blocks = create_random(len(weight) // 8, 8, 8)
    rescale = 1 + create_random(len(weight), *[1] * (weight.ndim - 1))
    rotation = compute_cayley_matrix(blocks, max_norm=0.01 * len(weight))
    tensors = {"oft_blocks": blocks, "rescale": rescale, "alpha": torch.tensor(0.01)}
    return tensors, rescale * (rotation.T @ weight.flatten(1)).view_as(weight)


def create_boft(weight):
    blocks = create_random(2, len(weight) // 4, 4, 4)
    # Within each 8 rows, the order in which the rows enter the blocks of each stage.
    stage_orders = [0, 2, 1, 3, 4, 6, 5, 7], [0, 4, 1, 5, 2, 6, 3, 7]
    expected = weight.flatten(1).clone()
    for stage_blocks, order in zip(blocks, stage_orders, strict=True):
        rows = [start + offset for start in range(0, len(weight), 8) for offset in order]
        expected[rows] = compute_cayley_matrix(stage_blocks) @ expected[rows]
    return {"oft_blocks": blocks, "alpha": torch.tensor(0.0)}, expected.view_as(weight)


def create_full_difference(weight):
    difference = create_random(*weight.shape)
    return {"diff": difference}, weight + difference


def assert_merges(path, module, tensors, base, expected):
    """At a LoRA weight of 0.5, the layer is halfway between `base` and `expected`."""
    tensors = {"alpha": torch.tensor(ALPHA)} | tensors
    stem = "lora_unet_" + module.replace(".", "_")
    write(path, {f"{stem}.{suffix}": x.contiguous() for suffix, x in tensors.items()})
    actual = load_weights([(path, 0.5)])[f"{module}.weight"]
    assert relative_error(2 * (actual - base), expected - base) < 1e-3


@pytest.mark.parametrize(
    ("create_layer", "modules"),
    [
        (create_flattened_lora, [CONV]),
        (create_tucker_locon, [CONV]),
        (create_loha, [LINEAR, CONV]),
        (create_tucker_loha, [CONV]),
        (create_full_lokr, [LINEAR, CONV]),
        (create_low_rank_lokr, [LINEAR, CONV]),
        (create_tucker_lokr, [CONV]),
        (create_glora, [LINEAR, CONV]),
        (create_early_glora, [LINEAR]),
        (create_input_ia3, [LINEAR, CONV]),
        (create_output_ia3, [LINEAR, CONV]),
        (create_constrained_oft, [LINEAR, CONV]),
        (create_boft, [LINEAR, CONV]),
        (create_full_difference, [LINEAR, CONV]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_lycoris_factorization_merges(tmp_path, base_weights, create_layer, modules):
    torch.manual_seed(0)
    for module in modules:
        base = base_weights[f"{module}.weight"].float()
        tensors, expected = create_layer(base)
        assert_merges(tmp_path / f"{module}.safetensors", module, tensors, base, expected)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("create_layer", "module"),
    [
        (create_flattened_lora, "mid_block.attentions.0.proj_in"),  # square
        (create_loha, CONV),
        (create_low_rank_lokr, LINEAR),
    ],
)
def test_dora_normalizes_either_axis(path, base_weights, create_layer, module, axis):
    torch.manual_seed(0)
    base = base_weights[f"{module}.weight"].float()
    tensors, updated = create_layer(base)
    other_axes = [index for index in range(base.ndim) if index != axis]
    magnitude = 1 + torch.rand_like(base.sum(other_axes, keepdim=True))
    expected = magnitude * F.normalize(updated, dim=other_axes)
    assert_merges(path, module, tensors | {"dora_scale": magnitude}, base, expected)


def test_norm_and_bias_differences_merge(path, base_weights):
    names = {
        "lora_unet_middle_block_0_in_layers_0.w_norm": "mid_block.resnets.0.norm1.weight",
        "lora_unet_middle_block_0_in_layers_0.b_norm": "mid_block.resnets.0.norm1.bias",
        "diffusion_model.out.0.diff": "conv_norm_out.weight",
        "diffusion_model.out.2.diff_b": "conv_out.bias",
    }
    write(path, {key: torch.ones(base_weights.shapes[name]) for key, name in names.items()})
    merged = load_weights([(path, 0.25)])
    for name in names.values():
        assert torch.allclose(merged[name], base_weights[name].float() + 0.25)


def test_int8_export_does_not_reuse_a_layer_whose_bias_changed(path, tmp_path):
    stages = Stages("demo", BuildSettings(backend="onnxruntime", precision="int8", device="cpu"))
    recipe = stages.recipe("unet", Shapes(1, 8, 8))
    recipe = replace(recipe, layers={CONV: recipe.layers[CONV]})
    lowering = stages.backend.lowering(stages.floats("unet"), recipe.precision)

    def export_unet(directory_name, earlier_directory=None):
        (directory := tmp_path / directory_name).mkdir()
        export(stages.components["unet"], lowering, recipe, directory, earlier_directory)
        return {file.name: file.read_bytes() for file in directory.iterdir()}

    base_files = export_unet("base")
    stages.set_loras(write(path, {f"unet.{CONV}.diff_b": torch.ones(64)}))
    assert base_files != export_unet("cold") == export_unet("warm", tmp_path / "base")


def test_bundled_embedding_is_rejected_only_in_a_prompt(path, caplog):
    layers = pairs("unet", LINEAR)
    embeddings = {
        "bundle_emb.my.subject.clip_l": torch.ones(2, 32),
        "bundle_emb.<style>.string_to_param.*": torch.ones(2, 32),
    }
    write(path, kohya("unet", layers) | embeddings)
    assert_adds(path, "unet", layers, 1)
    assert "'<style>', 'my.subject'" in caplog.text
    assert with_loras(open_checkpoint("demo"), None).bundled_embeddings == {}

    pipeline = Pipeline.load("demo", backend="torch", device="cpu", loras=path)
    pipeline.plan(["my.subjects, my subject"])
    with pytest.raises(BytefusionError, match=r"'my\.subject', a textual inversion embedding"):
        pipeline.plan(["a red (My.Subject:1.2)"])
    with pytest.raises(BytefusionError, match=r"'<style>'.*bundled in lora\.safetensors"):
        pipeline.plan(["a red heart"], negative_prompt="blue, <style>")
    pipeline.set_loras(None)
    pipeline.plan(["my.subject"])
