"""What goes with the demo model, made from it: ControlNets, a refiner and an inpainting UNet.

None is trained. Each changes the picture enough that leaving it out would show.
"""

import json
import shutil

import torch
from diffusers import ControlNetModel, UNet2DConditionModel
from PIL import Image, ImageDraw

from bytefusion.models.checkpoint import DEMO
from demo_model.scenes import COLOURS


def demo_unet():
    return UNet2DConditionModel.from_pretrained(DEMO / "unet", dtype=torch.float32)


@torch.no_grad()
def write_controlnet(folder, seed=0, attention=True):
    torch.manual_seed(seed)
    net = ControlNetModel.from_unet(demo_unet(), conditioning_embedding_out_channels=(8, 8, 16, 16))
    if not attention:  # like the "small" ones that diffusers publishes
        plain = {"down_block_types": ["DownBlock2D"] * 3, "mid_block_type": "UNetMidBlock2D"}
        whole, net = net, ControlNetModel.from_config({**net.config, **plain})
        net.load_state_dict(whole.state_dict(), strict=False)
    reader = net.controlnet_cond_embedding
    for conv in (reader.conv_in, *reader.blocks, reader.conv_out):
        torch.nn.init.normal_(conv.weight, std=1.7 * conv.weight[0].numel() ** -0.5)
        conv.bias.zero_()
    for conv in (*net.controlnet_down_blocks, net.controlnet_mid_block):
        torch.nn.init.normal_(conv.weight, std=0.15 * conv.in_channels**-0.5)
    net.save_pretrained(folder)
    return folder


def write_refiner(folder):
    """It reads the second encoder alone, and an aesthetic score."""
    shutil.copytree(DEMO, folder, ignore=shutil.ignore_patterns("text_encoder", "tokenizer"))
    unet = demo_unet()
    width = json.loads((DEMO / "text_encoder_2/config.json").read_text())["hidden_size"]
    added = unet.config.projection_class_embeddings_input_dim - unet.config.addition_time_embed_dim
    state = unet.state_dict()
    for name, value in state.items():
        if ".attn2.to_k." in name or ".attn2.to_v." in name:
            state[name] = value[:, -width:]
    state["add_embedding.linear_1.weight"] = state["add_embedding.linear_1.weight"][:, :added]
    state["conv_out.bias"] = state["conv_out.bias"] + 0.1
    changes = {"cross_attention_dim": width, "projection_class_embeddings_input_dim": added}
    _replace_unet(folder, unet, state, changes)
    index = json.loads((DEMO / "model_index.json").read_text()) | {
        "_class_name": "StableDiffusionXLImg2ImgPipeline",
        "force_zeros_for_empty_prompt": False,
        "requires_aesthetics_score": True,
        "text_encoder": [None, None],
        "tokenizer": [None, None],
    }
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


def write_inpainter(folder):
    shutil.copytree(DEMO, folder)
    unet = demo_unet()
    state = unet.state_dict()
    own = state["conv_in.weight"]
    more = torch.randn(len(own), 5, 3, 3, generator=torch.Generator().manual_seed(0))
    state["conv_in.weight"] = torch.cat([own, 0.15 * own.std() * more], 1)
    _replace_unet(folder, unet, state, {"in_channels": 9})
    return folder


def write_lcm(directory):
    """Its UNet has a guidance embedding, and its scheduler is LCM's."""
    shutil.copytree(DEMO, directory)
    unet = demo_unet()
    generator = torch.Generator().manual_seed(0)
    projection = 0.05 * torch.randn(unet.config.block_out_channels[0], 256, generator=generator)
    state = unet.state_dict() | {"time_embedding.cond_proj.weight": projection}
    _replace_unet(directory, unet, state, {"time_cond_proj_dim": 256})
    for name, changes in {
        "model_index.json": {"scheduler": ["diffusers", "LCMScheduler"]},
        "scheduler/scheduler_config.json": {"_class_name": "LCMScheduler"},
    }.items():
        (directory / name).write_text(json.dumps(json.loads((DEMO / name).read_text()) | changes))
    return directory


def _replace_unet(folder, like, state, changes):
    unet = UNet2DConditionModel.from_config({**like.config, **changes})
    unet.load_state_dict(state)
    shutil.rmtree(folder / "unet")
    unet.save_pretrained(folder / "unet")


def picture(size=(128, 128), colour="green", background="yellow"):
    image, box = Image.new("RGB", size, COLOURS[background]), _box(size, 0.15)
    ImageDraw.Draw(image).ellipse(box, COLOURS[colour])
    return image


def outline(size=(128, 128), inset=0.25, width=8):
    image = Image.new("RGB", size)
    ImageDraw.Draw(image).rectangle(_box(size, inset), outline="white", width=width)
    return image


def _box(size, inset):
    return [share * side for share in (inset, 1 - inset) for side in size]


def left_half(size=(128, 128)):
    mask = Image.new("L", size)
    mask.paste(255, (0, 0, size[0] // 2, size[1]))
    return mask
