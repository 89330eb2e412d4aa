"""A network's tensors as its files hold them, under diffusers' names."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from bytefusion.errors import BytefusionError
from bytefusion.models.part import Part
from bytefusion.models.tensor_names import group_aliases, normalize_tensor_name

# What a file is, by its suffix, if it was built from a model's weights.
COMPILED_FORMATS = {
    ".onnx": "an ONNX graph",
    **dict.fromkeys((".engine", ".plan", ".trt"), "a TensorRT engine"),
}
COMPILED_ADVICE = "bytefusion builds its own from the float .safetensors weights, so use those."
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_CONVERSION = """\
  import torch, safetensors.torch
  state = torch.load(open({!r}, "rb"), "cpu", weights_only=True)
  state = {{k: x.contiguous().clone() for k, x in state.get("state_dict", state).items()}}
  safetensors.torch.save_file(state, "converted.safetensors")"""


class Stored:
    """Every name that goes in or comes out is from `normalize_tensor_name`."""

    def __init__(self, part: Part) -> None:
        self._files = part.weight_files
        self.place = self._files[0] if part.original else self._files[0].parent  # for messages
        self._places: dict[str, tuple[Path, str]] = {}
        self._views = part.views or {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for name, view in self._views.items():
            self._places[name], self.shapes[name] = (self._files[0], view.key), view.size
        for path in self._files if part.views is None else ():
            with open_tensors(path) as file:
                for name, (key, *_) in group_aliases(file.keys(), normalize_tensor_name).items():
                    self._places[name] = path, key
                    self.shapes[name] = tuple(file.get_slice(key).get_shape())

    def __getitem__(self, name: str) -> Tensor:
        """A tensor on a mapping of its own, so that dropping it gives the memory back."""
        path, key = self._places[name]
        # safetensors would parse a whole checkpoint's header again for each tensor.
        if self._views and key in self._spans:
            dtype, start, end = self._spans[key]
            mapping = torch.from_file(str(path), False, end // dtype.itemsize, dtype=dtype)
            return self._viewed(mapping[start // dtype.itemsize :], name)
        with open_tensors(path) as file:
            return self._viewed(file.get_tensor(key), name)

    def mapped(self, names: Sequence[str]) -> list[Tensor]:
        """Tensors that share one mapping for each file."""
        files = {path: open_tensors(path) for path in self._files}
        whole = (files[path].get_tensor(key) for path, key in map(self._places.__getitem__, names))
        return [*map(self._viewed, whole, names)]

    @cached_property
    def _spans(self) -> dict[str, tuple[torch.dtype, int, int]]:
        """The bytes of each aligned tensor in a single file."""
        with open_tensors(self._files[0]), self._files[0].open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            first, spans = file.tell(), {}
        header.pop("__metadata__", None)
        for key, entry in header.items():
            start, end = (first + offset for offset in entry["data_offsets"])
            if (dtype := _DTYPES.get(entry["dtype"])) and start % dtype.itemsize == 0:
                spans[key] = dtype, start, end
        return spans

    def _viewed(self, tensor: Tensor, name: str) -> Tensor:
        if view := self._views.get(name):
            start = int(tensor.storage_offset()) + view.offset
            tensor = tensor.as_strided(view.size, view.stride, start).contiguous()
        # PyTorch has next to no arithmetic in FP8, and FP16 holds each such value exactly.
        return tensor.half() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def stored_bytes(part: Part) -> int:
    """Of a file with several networks, this one's share, as if they had the same precision."""
    size = sum(path.stat().st_size for path in part.weight_files)
    if part.views is None:
        return size
    with open_tensors(part.weight_files[0]) as file:
        whole = sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
    return size * sum(math.prod(view.size) for view in part.views.values()) // whole


def open_tensors(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise BytefusionError(_why_unreadable(path, error)) from error


def _why_unreadable(path: Path, error: Exception) -> str:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as reason:
        return f"Cannot read {path}: {reason.strerror}."
    if description := COMPILED_FORMATS.get(path.suffix.lower()):
        return f"{path} is {description}, which is not read. {COMPILED_ADVICE}"
    if start.startswith(b"GGUF"):
        return f"{path} is in GGUF, which is not read. Use the .safetensors file it was made from."
    if start.startswith((b"PK\x03\x04", b"\x80")) and start[8:9] != b"{":
        return (
            f"{path} is a pickle. A pickle can run code, so it is never opened. If you trust it, "
            f"convert it in Python:\n{_CONVERSION.format(str(path))}"
        )
    cause, fix = str(error), "Download or copy it again."
    if start.startswith(b"version https://git-lfs"):
        cause, fix = "it is a git-lfs pointer", "Run `git lfs pull`."
    elif start.lstrip().startswith(b"<") and start[8:9] != b"{":
        cause, fix = "it is a web page", "Download it again, logged in if the site asks for that."
    return f"{path} is not a whole safetensors file ({cause}). {fix}"
