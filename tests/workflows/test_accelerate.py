"""Accelerated diffusers pipelines, each against a stock one that gets the same treatment."""

import copy
from functools import cache

import diffusers
import peft
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor2_0
from safetensors.torch import save_file

import bytefusion
from bytefusion import BytefusionError, Pipeline, accelerate, last_latency
from bytefusion.engines.pytorch.blocks import Transformer
from bytefusion.models.checkpoint import DEMO
from bytefusion.workflows.accelerate.model import Model
from bytefusion.workflows.accelerate.seats import seat_of
from companions import left_half, outline, picture
from oracle import PROMPT, assert_alike, psnr

FLOAT = {"backend": "torch", "precision": "fp32", "device": "cpu"}
SIZE = (64, 64)
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning:peft")


@cache
def _loaded(folder, task):
    pipe = getattr(diffusers, f"StableDiffusionXL{task}Pipeline").from_pretrained(
        folder, dtype=torch.float32
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def stock(folder=DEMO, task=""):
    return copy.deepcopy(_loaded(folder, task))


def disarmed(pipe):
    """Its stock layers fail if they run. A hook would be refused, and this goes unnoticed."""
    modules = [own for own in pipe.components.values() if isinstance(own, torch.nn.Module)]
    for layer in (layer for module in modules for layer in module.modules()):
        if isinstance(layer, torch.nn.GroupNorm | torch.nn.LayerNorm):
            layer._call_impl = lambda *_, **__: pytest.fail("a stock layer ran")
    return pipe


def pair(folder=DEMO, task="", **options):
    return accelerate(disarmed(stock(folder, task)), **FLOAT | options), stock(folder, task)


def draw(pipe, **options):
    usual = {"num_inference_steps": 2, "guidance_scale": 2}
    usual |= {} if "prompt_embeds" in options else {"prompt": PROMPT}
    usual |= {} if "image" in options else {"height": 64, "width": 64}
    return pipe(generator=torch.Generator().manual_seed(0), **usual | options).images


def alike(pipes, **options):
    ours, theirs = (draw(pipe, **options) for pipe in pipes)
    assert_alike(ours, theirs, 50)
    return ours[0]


def calls(pipe):
    return {row.name: row.calls for row in last_latency(pipe).modules}


@pytest.fixture(scope="module")
def pipes():
    """For tests that leave the modules as they found them."""
    return pair()


@pytest.fixture(scope="module")
def changing():
    """For tests that change the weights of both alike."""
    return pair()


def test_calls_match_diffusers(pipes):
    plain = alike(pipes)
    assert calls(pipes[0]) == {"CLIP": 1, "CLIP 2": 1, "UNet": 2, "VAE-Dec": 1, "Other": 1}
    for options in (
        {"clip_skip": 1, "negative_prompt": "a blue square"},
        {"original_size": (512, 256), "crops_coords_top_left": (40, 8)},
    ):
        assert psnr(alike(pipes, **options), plain) < 50
    alike(pipes)
    assert set(last_latency(pipes[0]).setup_ms) <= {"copy"}


def test_from_pipe_and_the_vae_s_own_tiles(pipes):
    tasks = [diffusers.AutoPipelineForImage2Image.from_pipe(pipe) for pipe in pipes]
    alike(tasks, image=picture(SIZE), strength=0.5)
    assert calls(tasks[0])["VAE-Enc"] == 1
    tasks = [diffusers.StableDiffusionXLInpaintPipeline.from_pipe(pipe) for pipe in pipes]
    alike(tasks, image=picture(SIZE), mask_image=left_half(SIZE), height=64, width=64)
    latents, images = torch.randn(2, 4, 8, 12), []
    for vae in (pipe.vae for pipe in pipes):
        with pytest.MonkeyPatch.context() as patch, torch.no_grad():
            for name, value in (("tile_latent_min_size", 8), ("tile_sample_min_size", 64)):
                patch.setattr(vae, name, value)
            patch.setattr(vae, "use_tiling", True)
            patch.setattr(vae, "use_slicing", True)
            images.append(vae.decode(latents).sample)
    torch.testing.assert_close(*images, atol=1e-3, rtol=0)


def test_long_embeddings_that_a_callback_edits_in_inference_mode(pipes, monkeypatch):
    text, _, pooled, _ = pipes[1].encode_prompt([PROMPT, "a blue star"])
    given = {"prompt_embeds": text.reshape(1, 154, -1), "pooled_prompt_embeds": pooled[:1]}

    def edit(_pipe, step, _timestep, tensors):
        if step == 0:
            tensors["prompt_embeds"].mul_(-30)
        return {}

    given |= {"num_inference_steps": 3, "callback_on_step_end_tensor_inputs": ["prompt_embeds"]}
    reads, project = [], Transformer.project_prompt
    monkeypatch.setattr(Transformer, "project_prompt", lambda *x: reads.append(x[0]) or project(*x))
    with torch.inference_mode():
        plain = alike(pipes, **given)
        reads.clear()
        assert psnr(alike(pipes, callback_on_step_end=edit, **given), plain) < 45
    assert reads and len(reads) == len(set(reads))  # once for each transformer


def test_another_scheduler_size_and_batch(pipes):
    others = [diffusers.StableDiffusionXLPipeline(**pipe.components) for pipe in pipes]
    for pipe in others:
        pipe.scheduler = diffusers.DDIMScheduler.from_config(pipe.scheduler.config)
    prompts = {"prompt": [PROMPT, "a star", "a ring"], "guidance_scale": 0}
    alike(others, height=64, width=96, **prompts)
    assert last_latency(others[0]).images == 3


def test_an_inpainting_unet_and_the_global_seed(companion):
    images = []
    for pipe in pair(companion("inpainter"), "Inpaint", low_vram=True):
        torch.manual_seed(1)
        pictures = {"image": picture(SIZE), "mask_image": left_half(SIZE)}
        images += pipe(PROMPT, height=64, width=64, num_inference_steps=3, **pictures).images
    assert psnr(*images) > 50


def test_a_refiner_is_accelerated_with_its_base(companion):
    images = []
    for ours in (True, False):
        base, refiner = stock(), stock(companion("refiner"), "Img2Img")
        refiner.text_encoder_2 = base.text_encoder_2
        refiner.vae.decoder.conv_out.bias.data += 0.2
        if ours:
            with pytest.raises(BytefusionError, match=r"accelerate\(base, refiner=pipe\)"):
                accelerate(refiner, **FLOAT)
            accelerate(disarmed(base), refiner=disarmed(refiner), **FLOAT)
        latents = draw(base, num_inference_steps=4, denoising_end=0.5, output_type="latent")
        images += draw(refiner, image=latents, num_inference_steps=4, denoising_start=0.5)
    assert psnr(*images) > 50


@cache
def lora():
    pipe, state = stock(), {}
    torch.manual_seed(0)
    for name, targets in (("unet", ["to_v", "conv1"]), ("text_encoder_2", ["v_proj"])):
        module = getattr(pipe, name)
        module.add_adapter(peft.LoraConfig(r=2, lora_alpha=2, target_modules=targets))
        for key, value in peft.get_peft_model_state_dict(module).items():
            state[f"{name}.{key}"] = 0.08 * torch.randn_like(value)
    return state


def test_engines_follow_loras(changing):
    pipes, state = changing, lora()

    def after(change, **options):
        for pipe in pipes:
            change(pipe)
        return alike(pipes, **options)

    scaled = after(
        lambda pipe: pipe.load_lora_weights(dict(state), adapter_name="a"),
        cross_attention_kwargs={"scale": 0.3},
    )
    assert psnr(after(lambda pipe: pipe.set_adapters("a", 0.3)), scaled) > 50
    assert psnr(after(lambda pipe: pipe.unload_lora_weights()), scaled) < 45


def test_engines_follow_edits_swaps_and_new_tokens(changing, tmp_path):
    pipes = changing
    torch.manual_seed(0)
    width = pipes[0].text_encoder.config.hidden_size
    save_file({"<toy>": torch.randn(width)}, tmp_path / "toy.safetensors")
    alike(pipes)
    for pipe in pipes:
        pipe.load_lora_weights(dict(lora()))
        pipe.fuse_lora()
        pipe.vae = copy.deepcopy(_loaded(DEMO, "").vae)
        pipe.vae.decoder.conv_out.bias.data += 0.2
        pipe.load_textual_inversion(str(tmp_path / "toy.safetensors"))
    disarmed(pipes[0])
    prompts = {"prompt": "a <toy> on white", "prompt_2": "a heart"}
    before = alike(pipes, **prompts)
    for pipe in pipes:
        pipe.vae.decoder.conv_out.bias.data[0] -= 0.5
    assert psnr(alike(pipes, **prompts), before) < 45


def test_controlnets_that_join_later(companion, changing):
    def controlled(pipe):
        folders = companion("controlnet"), companion("controlnet", seed=1, attention=False)
        nets = [diffusers.ControlNetModel.from_pretrained(folder) for folder in folders]
        nets[1].register_to_config(controlnet_conditioning_channel_order="bgr")
        return diffusers.StableDiffusionXLControlNetPipeline.from_pipe(pipe, controlnet=nets)

    pipes = changing
    both = disarmed(controlled(pipes[0])), controlled(pipes[1])
    options = {"image": [outline(SIZE), picture(SIZE)], "controlnet_conditioning_scale": [1, 0.5]}
    options["guidance_scale"] = 0
    steered = alike(both, control_guidance_end=[0.5, 1.0], **options)
    assert calls(both[0])["ControlNet 2"] == 2
    assert psnr(alike(both, guess_mode=True, **options), steered) < 45
    assert psnr(alike(pipes, guidance_scale=0), steered) < 45


def test_an_fp16_pipeline_keeps_its_dtypes_and_its_engines(pipes):
    pipe = disarmed(stock().to(dtype=torch.float16))
    pipe.vae.register_to_config(force_upcast=True)
    assert accelerate(accelerate(pipe, **FLOAT), **FLOAT) is pipe
    assert draw(pipe, output_type="latent").dtype == torch.float16
    latents = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    for _ in range(2):
        ours = draw(pipe, latents=latents.half())
    assert set(last_latency(pipe).setup_ms) <= {"copy"} and pipe.vae.dtype == torch.float16
    assert_alike(ours, draw(pipes[1], latents=latents), 45)


def test_weights_stay_on_the_cpu_while_the_module_is_on_its_device():
    unet = accelerate(stock(), **FLOAT).unet.to("meta", torch.bfloat16)
    assert (unet.device.type, unet.dtype) == ("meta", torch.bfloat16)
    assert {(x.device.type, x.dtype) for x in [*unet.parameters()][1:]} == {("cpu", torch.bfloat16)}


def test_int8_scores_as_txt2img_does_and_is_found_again():
    options = {"backend": "openvino", "precision": "int8", "float_precision": "fp32"}
    options |= {"calibration_size": 1, "calibration_steps": 2}
    pipe, used, call = stock(), stock(), {"num_inference_steps": 4}
    for own in (pipe, used):
        own.unet.register_to_config(sample_size=8)  # calibrates at 64 px
    accelerate(disarmed(pipe), **options)
    (ours,), (wanted,) = draw(pipe, **call), draw(used, **call)
    assert {row.name: row.precision[:4] for row in last_latency(pipe).modules}["UNet"] == "INT8"
    folder = seat_of(pipe.unet).runner.stages.checkpoint.root  # which saves a second build
    (plain,) = Pipeline.load(folder, **options)(PROMPT, steps=4).images
    assert psnr(plain, wanted) - 3 < psnr(ours, wanted) < 60
    accelerate(used, **options)
    assert psnr(*draw(disarmed(used), **call), ours) > 60
    assert not {"calibrate", "export", "build"} & last_latency(used).setup_ms.keys()


class Mine(AttnProcessor2_0):
    pass


def _patched(layer, name, value):
    return lambda pipe, patch: patch.setattr(pipe.unet.get_submodule(layer), name, value, False)


def _freeu(pipe, patch):
    for factor in ("s1", "s2", "b1", "b2"):
        patch.setattr(pipe.unet.up_blocks[0], factor, 1.1, raising=False)


RELU = torch.nn.ReLU()
ATTENTION = "mid_block.attentions.0.transformer_blocks.0.attn1"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (_freeu, "FreeU"),
        (_patched(ATTENTION, "processor", Mine()), "attention processor Mine"),
        (
            lambda pipe, patch: patch.setitem(vars(pipe.unet), "encoder_hid_proj", RELU),
            "IP-Adapter",
        ),
        (_patched("", "_hf_hook", object()), "offloading"),
        (_patched("conv_in", "padding_mode", "circular"), "padding_mode = 'circular'"),
        (_patched("conv_in", "forward", print), "conv_in has a replaced forward"),
        (lambda pipe, patch: patch.setitem(pipe.unet._modules, "conv_act", RELU), "ReLU in place"),
        (lambda pipe, patch: patch.setitem(pipe.unet.conv_in._forward_hooks, 0, print), "hook"),
    ],
)
def test_changes_that_engines_cannot_follow_are_refused(pipes, change, words):
    with pytest.MonkeyPatch.context() as patch:
        for pipe in pipes:
            change(pipe, patch)
        with pytest.raises(BytefusionError, match=words):
            draw(pipes[0])
        with pytest.raises(BytefusionError, match=words):
            accelerate(pipes[1], **FLOAT)
    assert "forward" not in vars(pipes[1].text_encoder)


def test_inputs_that_engines_lack_are_refused(pipes):
    pipe, x = pipes[0], torch.zeros(2, 4, 8, 8)
    with torch.no_grad():
        text, _, pooled, _ = pipe.encode_prompt(PROMPT)
    added = {"text_embeds": pooled, "time_ids": torch.zeros(1, 6)}
    usual = {"sample": x, "timestep": 1, "encoder_hidden_states": text, "added_cond_kwargs": added}
    for more, words in (
        ({"encoder_attention_mask": torch.ones(1, 77)}, "encoder_attention_mask"),
        ({"down_intrablock_additional_residuals": [x]}, "T2I-Adapter"),
        ({"mid_block_additional_residual": x}, "1 residuals"),
        ({"cross_attention_kwargs": {"gligen": {}}}, "gligen"),
        ({"encoder_hidden_states": text[:, :40]}, "40 tokens"),
        ({"encoder_hidden_states": text[..., :8]}, r"shape \[1, 77, 8\]"),
        ({"sample": x * torch.nan}, "UNet gave NaN"),
        ({"sample": x.clone().requires_grad_()}, "gradient"),
    ):
        with pytest.raises(BytefusionError, match=words):
            pipe.unet(**usual | more)
    with pytest.raises(BytefusionError, match="clip_skip can be 2"):
        draw(pipe, clip_skip=3)
    with pytest.raises(BytefusionError, match="last_hidden_state"):
        torch.cat([pipe.text_encoder(torch.zeros(1, 77, dtype=torch.long))[0]])
    with pytest.raises(BytefusionError, match="cannot be copied"):
        copy.deepcopy(pipe.vae)


def test_other_pipelines_and_options_are_refused(pipes):
    other = diffusers.DDPMPipeline(pipes[1].unet, pipes[1].scheduler)
    with pytest.raises(BytefusionError, match="DDPMPipeline is not an SDXL pipeline"):
        bytefusion.accelerate(other)
    for option, words in (("loras", "load_lora_weights"), ("refiner", "str is not")):
        with pytest.raises(BytefusionError, match=words):
            accelerate(pipes[1], **{option: "a/path"})
    with pytest.raises(BytefusionError, match="finished no call"):
        last_latency(pipes[1])


def test_a_call_that_a_callback_ends_is_no_part_of_the_next_ones_latency(pipes):
    with pytest.raises(ZeroDivisionError):
        draw(pipes[0], callback_on_step_end=lambda *_: 1 / 0)
    draw(pipes[0])
    assert calls(pipes[0])["UNet"] == 2


def test_a_choice_of_sampler_changes_nothing_that_is_calibrated():
    pipe = stock()
    before = Model.of(pipe, None)
    pipe.scheduler = diffusers.UniPCMultistepScheduler.from_config(pipe.scheduler.config)
    assert Model.of(pipe, None) == before
    with pytest.raises(BytefusionError, match="no option 'refit'"):
        accelerate(pipe, refit=True)
