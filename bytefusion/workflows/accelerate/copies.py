"""A live module's weights as a folder in the store, named by their values."""

from __future__ import annotations

import hashlib
import json
import logging
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bytefusion.errors import BytefusionError
from bytefusion.store import Json, Store, key_of
from bytefusion.workflows.accelerate.changes import Stamp
from bytefusion.workflows.accelerate.layers import Weight, stock_twin, weights_of

log = logging.getLogger(__name__)

CONFIG, WEIGHTS = "config.json", "model.safetensors"
_DTYPES = {torch.float16: "F16", torch.bfloat16: "BF16", torch.float32: "F32"}
_PROVENANCE = ("dtype", "architectures", "transformers_version")
# Applied around the engine, so that its graph is that of any other ControlNet.
_OUTSIDE = ("controlnet_conditioning_channel_order", "global_pool_conditions")
_CLIP_LAYER = re.compile(r"encoder\.layers\.(\d+)\.")


@dataclass(frozen=True)
class _Content:
    tensor: Tensor  # held, so that its id is not given to another
    version: int
    dtype: torch.dtype  # the narrowest that holds it, so that an upcast changes no key
    digest: str


class Copies:
    """Of one module: one for each state that it has been called in."""

    def __init__(self, label: str, module: nn.Module) -> None:
        self._label, self._module = label, module
        self._stamp: Stamp | None = None
        self._config: Json = {}
        self._contents: dict[int, _Content] = {}
        self._folders: dict[tuple[Path, float, int], Path] = {}

    def refresh(self) -> None:
        """Take in what has changed, or refuse it."""
        if self._stamp and self._stamp.holds():
            return
        stamp, config = Stamp(self._module), config_of(self._module)
        if config != self._config:
            self._twin, self._config = stock_twin(self._module), config
        self._weights = weights_of(self._label, self._module, self._twin)
        self._hash()
        self._stamp, self._folders = stamp, {}

    def folder(self, store: Store, lora_scale: float = 1, skip: int = 0) -> Path:
        """As of the last refresh. A text encoder's last `skip` layers are left out."""
        key = store.root, lora_scale, skip
        if key not in self._folders:
            config = dict(self._config)
            weights = {name: _scaled(own, lora_scale) for name, own in self._weights.items()}
            if skip:
                config["num_hidden_layers"] = depth = config["num_hidden_layers"] - skip
                weights = {
                    name: own
                    for name, own in weights.items()
                    if not (layer := _CLIP_LAYER.search(name)) or int(layer[1]) < depth
                }
            self._folders[key] = self._obtain(store, config, weights)
        return self._folders[key]

    def _obtain(self, store: Store, config: Json, weights: Mapping[str, Weight]) -> Path:
        def digest(tensor: Tensor) -> str:
            return self._contents[id(tensor)].digest

        # A sum is rounded as `fuse_lora` would round it.
        dtypes = {
            name: own.base.dtype if own.loras else self._contents[id(own.base)].dtype
            for name, own in weights.items()
        }
        values = {
            name: [str(dtypes[name]), digest(own.base)]
            + [f"{digest(lora.down)} {digest(lora.up)} {lora.scale}" for lora in own.loras]
            for name, own in weights.items()
        }

        def make(folder: Path) -> None:
            log.info("Copying the weights of %s to the cache", self._label)
            (folder / CONFIG).write_text(json.dumps(config, sort_keys=True))
            _write(folder / WEIGHTS, weights, dtypes)

        inputs = {"config": config, "values": key_of(values)}
        return store.obtain("weights", "module", inputs, make).folder

    def _hash(self) -> None:
        def content(tensor: Tensor) -> _Content:
            known = self._contents.get(id(tensor))
            if known and known.version == tensor._version:
                return known
            narrow = _narrowest(tensor.detach())
            digest = hashlib.sha256(f"{narrow.dtype}{list(narrow.shape)}".encode())
            digest.update(_bytes(narrow))
            return _Content(tensor, tensor._version, narrow.dtype, digest.hexdigest())

        tensors = [own.base for own in self._weights.values()]
        tensors += [x for own in self._weights.values() for a in own.loras for x in (a.down, a.up)]
        with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:
            self._contents = {id(own.tensor): own for own in pool.map(content, tensors)}


def config_of(part: Any) -> Json:
    """That of a module or a scheduler, without what says only where it came from."""
    if hasattr(part, "to_json_string"):
        config, named = json.loads(part.to_json_string()), {"_class_name": type(part).__name__}
    else:
        config, named = json.loads(part.config.to_json_string(use_diff=False)), {}
    left_out = (*_PROVENANCE, *_OUTSIDE)
    return {k: value for k, value in config.items() if k[0] != "_" and k not in left_out} | named


def _scaled(weight: Weight, factor: float) -> Weight:
    # diffusers multiplies a scale and divides it again at every call, which moves its last digit.
    loras = (replace(own, scale=float(f"{own.scale * factor:.9g}")) for own in weight.loras)
    return Weight(weight.base, tuple(own for own in loras if own.scale))


def _narrowest(tensor: Tensor) -> Tensor:
    for dtype in (torch.float16, torch.bfloat16):
        if tensor.dtype == dtype or torch.equal(tensor.to(dtype).to(tensor.dtype), tensor):
            return tensor.to(dtype)
    return tensor.float()


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data


def _write(path: Path, weights: Mapping[str, Weight], dtypes: Mapping[str, torch.dtype]) -> None:
    """safetensors' own writer wants all the tensors in memory at once."""
    names = sorted(weights, key=lambda name: -dtypes[name].itemsize)  # keeps each one aligned
    header, end = {}, 0
    for name in names:
        base, dtype = weights[name].base, dtypes[name]
        if dtype not in _DTYPES:
            raise BytefusionError(f"A LoRA cannot be merged in {dtype}. Use torch.float32.")
        start, end = end, end + base.numel() * dtype.itemsize
        header[name] = {"dtype": _DTYPES[dtype], "shape": base.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(_bytes(weights[name].merged().to(dtypes[name])))
