"""The `torch` back end's 8-bit layers on the CPU."""

from unittest.mock import Mock

import pytest
import torch

from bytefusion.engines.devices import CPU
from bytefusion.engines.pytorch import engine as engine_module
from bytefusion.engines.pytorch.network import Network
from bytefusion.engines.pytorch.ops import TorchOps
from bytefusion.engines.pytorch.trace import listen_to_launches
from bytefusion.graphs.parts import PROMPT as PROMPT_INPUT
from bytefusion.models.components import Shapes
from bytefusion.models.modules import TorchModule
from bytefusion.pipelines.checks import reference_of
from bytefusion.pipelines.stages import Stages
from bytefusion.settings import BuildSettings
from oracle import PROMPT, assert_alike, relative_error, stock_images


def errors(name, shapes, **options):
    """Of our engine and of ONNX Runtime's, against PyTorch in FP32, over a batch of samples."""
    found = []
    for backend in ("torch", "onnxruntime"):
        settings = BuildSettings(backend=backend, device="cpu", float_precision="fp32", **options)
        stages = Stages("demo", settings)
        component, reference = stages.components[name], reference_of(stages, name, shapes)
        inputs = {n: reference[n].repeat_interleave(shapes.batch, 0) for n in component.inputs}
        if name == "unet":
            inputs["sample"].normal_(generator=torch.Generator().manual_seed(0))
        engine = stages.load(name, shapes, stages.engine(name, shapes))
        ((key, expected),) = TorchModule(component, torch.float32, CPU)(inputs).items()
        found.append(relative_error(engine(inputs)[key], expected))
    return found


@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("unet", Shapes(12, 16, 16), {"precision": "int8", "quant_level": 3}),
        ("unet", Shapes(12, 15, 18), {"precision": "int8", "quant_level": 3}),
        ("unet", Shapes(12, 16, 16), {"precision": "fp8", "quant_level": 3}),
        ("vae_decoder", Shapes(1, 16, 16), {"vae_precision": "int8"}),
    ],
    ids=["int8", "odd size", "fp8", "decoder"],
)
def test_a_recipe_costs_what_it_costs_in_an_onnx_graph(name, shapes, options):
    ours, theirs = errors(name, shapes, **options)
    assert 0.7 * theirs < ours < 1.3 * theirs


def test_a_recipe_may_split_the_layers_that_run_as_one(tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('precision = "int8"\nlevel = 3\n[layers]\n"*.to_k" = "float"\n')
    ours, theirs = errors("unet", Shapes(12, 16, 16), recipe=recipe)
    assert 0.7 * theirs < ours < 1.3 * theirs


def test_fp8_on_a_cpu_says_that_it_is_slow_and_that_attention_stays_float(cli, tmp_path):
    options = "--backend", "torch", "--device", "cpu", "--fp8", "--engine-dir", tmp_path
    found = cli("inspect", *options, "--component", "unet").output
    assert "slow reference kernels" in found
    result = cli("txt2img", *options, "--steps", 1)  # from the cache
    assert "Warning: torch has no FP8 kernels for cpu" in result.output
    assert "attentions stay float: PyTorch has no fused 8-bit attention" in result.output


def test_each_prompt_gets_its_own_keys_and_values(demo):
    pipe, other = demo(backend="torch", precision="fp32"), "a green ring on black"
    for prompt in (PROMPT, other, PROMPT):
        assert_alike(pipe(prompt, steps=2).images, stock_images(prompt, steps=2), 50)


def test_graphs_follow_the_shapes_and_skip_only_a_zero_negative_prompt(monkeypatch):
    def create_runner(variants, captured_inputs, _device):
        variants[0](captured_inputs)

        def replay(inputs, variant_index=0):
            assert all(inputs[name].shape == x.shape for name, x in captured_inputs.items())
            return variants[variant_index](inputs)

        return replay

    capture = Mock(side_effect=create_runner)
    monkeypatch.setattr(engine_module, "CudaGraphRunner", capture)
    component = Stages("demo", BuildSettings(backend="torch", device="cpu")).components["unet"]
    network = Network(component, {}, torch.float32, CPU, TorchOps())
    engine = engine_module.TorchEngine(network, uses_graphs=True)
    stock = TorchModule(component, torch.float32, CPU)
    torch.manual_seed(0)
    for batch_size, zero_row_count, expected_captures, expected_cross_attentions in [
        (4, 2, 2, 1),
        (4, 1, 0, 2),
        (4, 2, 0, 1),
        (3, 1, 2, 1),
        (2, 0, 2, 2),
    ]:
        shapes = Shapes(batch_size, 6, 5)
        inputs = {name: torch.randn(component.shape(name, shapes)) for name in component.inputs}
        inputs[PROMPT_INPUT][:zero_row_count] = 0
        capture.reset_mock()
        assert relative_error(engine(inputs)["prediction"], stock(inputs)["prediction"]) < 1e-5
        assert capture.call_count == expected_captures
        listener = Mock()
        with listen_to_launches(listener):
            engine(inputs)
        modules = [call.args[1] for call in listener.call_args_list]
        cross_attention = ("mid_block.attentions.0.transformer_blocks.0.attn2",)
        assert modules.count(cross_attention) == expected_cross_attentions
