"""LoRAs for the demo model, and what stock diffusers makes of them."""

import re
import warnings
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import diffusers
import pytest
import torch
from filelock import FileLock
from safetensors.torch import save_file

from bytefusion.models.checkpoint import DEMO
from bytefusion.models.components import components_of
from bytefusion.models.lora import with_loras
from bytefusion.models.modules import skeleton
from bytefusion.models.opening import open_checkpoint
from bytefusion.models.stored import Stored
from oracle import PROMPT, SCHEDULERS, relative_error

STEPS = 3
KOHYA = {"unet": "lora_unet", "text_encoder": "lora_te1", "text_encoder_2": "lora_te2"}
ATTENTION = r"\.(attn[12]|self_attn)\."


def pairs(network, layers=ATTENTION, size=0.1, rank=4, seed=0):
    """A down and an up matrix for each layer, whose product is `size` times as large as it."""
    generator, found = torch.Generator().manual_seed(seed), {}
    stored = Stored(open_checkpoint("demo").parts[network])
    for name, shape in sorted(stored.shapes.items()):
        if len(shape) > 1 and re.search(layers, name):
            down = torch.randn(rank, *shape[1:], generator=generator) / rank**0.5
            up = torch.randn(shape[0], rank, *[1] * (len(shape) - 2), generator=generator)
            inner = "text_model." * (network != "unet" and "projection" not in name)
            found[inner + name.removesuffix(".weight")] = down, up * size * stored[name].std()
    return found


def named(prefix, layers):
    """As diffusers and PEFT name them."""
    return {
        f"{prefix}{module}.lora_{letter}.weight": matrix
        for module, pair in layers.items()
        for letter, matrix in zip("AB", pair, strict=True)
    }


def kohya(network, layers, alpha=None):
    found = {}
    for module, (down, up) in layers.items():
        stem = f"{KOHYA[network]}_{module.replace('.', '_')}"
        found |= {f"{stem}.lora_down.weight": down, f"{stem}.lora_up.weight": up}
        found |= {} if alpha is None else {f"{stem}.alpha": torch.tensor(float(alpha))}
    return found


def write(path, tensors, metadata=None):
    save_file({key: x.clone() for key, x in tensors.items()}, path, metadata)
    return path


def load_weights(loras, network="unet"):
    """Return the demo model's weights with `loras` merged."""
    return skeleton(components_of(with_loras(open_checkpoint("demo"), loras))[network])[1]


def assert_adds(loras, network, layers, scale):
    base, merged = load_weights(None, network), load_weights(loras, network)
    assert sum(map(merged.has_updates, merged.shapes)) == len(layers)
    for module, (down, up) in layers.items():
        added = (merged[f"{module}.weight"] - base[f"{module}.weight"]).flatten(1)
        assert relative_error(added, scale * up.flatten(1) @ down.flatten(1)) < 1e-4, module


@pytest.fixture(scope="session")
def lora_files(shared_cache):
    """`a` and `b` change different layers. `onnx` is a folder in which no export is trimmed."""
    folder = shared_cache.with_name("loras")
    files = {name: folder / f"{name}.safetensors" for name in ("a", "b", "text")}
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            folder.mkdir()
            everywhere = (named(f"{net}.", pairs(net, size=0.3)) for net in KOHYA)
            write(files["a"], {key: x for own in everywhere for key, x in own.items()})
            inner = pairs("unet", r"\.ff\.|up_blocks.*conv1", size=0.6, seed=1)
            write(files["b"], kohya("unet", inner, alpha=2))
            text = pairs("text_encoder_2", r"self_attn|mlp", size=0.6, seed=2)
            write(files["text"], kohya("text_encoder_2", text))
    return SimpleNamespace(**files, onnx=folder / "onnx")


@cache
def _stock():
    pipe = diffusers.StableDiffusionXLPipeline.from_pretrained(DEMO, dtype=torch.float32)
    pipe.set_progress_bar_config(disable=True)
    return pipe, pipe.scheduler


@contextmanager
def stock(*loras):
    """The stock pipeline, with each path loaded at its weight."""
    pipe, names = _stock()[0], [f"lora{index}" for index in range(len(loras))]
    try:
        for name, (path, _) in zip(names, loras, strict=True):
            with warnings.catch_warnings(action="ignore"):  # PEFT's, of a second adapter
                pipe.load_lora_weights(path.parent, weight_name=path.name, adapter_name=name)
        if loras:
            pipe.set_adapters(names, [float(weight) for _, weight in loras])
        yield pipe
    finally:
        pipe.unload_lora_weights()


@cache
def stock_images(*loras, steps=STEPS, guidance_scale=2, scheduler="Euler", **config):
    with stock(*loras) as pipe:
        pipe.scheduler = SCHEDULERS[scheduler][0].from_config(_stock()[1].config, **config)
        options = {"num_inference_steps": steps, "guidance_scale": guidance_scale}
        return pipe(PROMPT, generator=torch.Generator().manual_seed(0), **options).images
