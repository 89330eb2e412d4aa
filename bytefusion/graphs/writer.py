"""Writes ONNX models that share one data file. Weights go to disk as they come, one at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any, BinaryIO

import torch
from onnx import ModelProto, NodeProto, TensorProto, helper
from torch import Tensor

from bytefusion import __version__
from bytefusion.models.components import Axes, Component

MODEL_FILE = "model.onnx"
DATA_FILE = "model.onnx.data"
ONNX_TYPE = {
    torch.float32: TensorProto.FLOAT,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.float8_e4m3fn: TensorProto.FLOAT8E4M3FN,
    torch.int8: TensorProto.INT8,
    torch.uint8: TensorProto.UINT8,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
}
_INLINE_BYTES = 1024
_ALIGNMENT = 64


class Written:
    """The tensors of an earlier export, by name."""

    def __init__(self, folder: Path) -> None:
        self._data = folder / DATA_FILE
        self._tensors: dict[str, TensorProto] = {}
        for file in folder.glob("*.onnx"):
            graph = ModelProto.FromString(file.read_bytes()).graph
            self._tensors |= {tensor.name: tensor for tensor in graph.initializer}

    def like(self, wanted: TensorProto) -> bytes:
        found = self._tensors[wanted.name]
        assert (found.dims, found.data_type) == (wanted.dims, wanted.data_type), wanted.name
        if not (place := {entry.key: entry.value for entry in found.external_data}):
            return bytes(found.raw_data)
        with self._data.open("rb") as data:
            data.seek(int(place["offset"]))
            return data.read(int(place["length"]))


class GraphWriter:
    """Values are their names. A node is named `<module path>/<operator>`.

    A tensor on the meta device stands for the one of its name in `earlier`.
    """

    def __init__(self, data: BinaryIO, earlier: Written | None = None) -> None:
        self._data, self.earlier = data, earlier
        self._nodes: list[NodeProto] = []
        self._initializers: dict[str, TensorProto] = {}
        self._uses: Counter[str] = Counter()

    def op(self, scope: str, operator: str, *inputs: str, **attributes: Any) -> str:
        return self.ops(scope, operator, inputs, 1, **attributes)[0]

    def ops(
        self, scope: str, operator: str, inputs: Sequence[str], count: int, **attributes: Any
    ) -> list[str]:
        """A node with `count` outputs."""
        name = self._unique(f"{scope}/{operator}")
        outputs = [f"{name}:{index}" for index in range(count)]
        self._nodes.append(helper.make_node(operator, inputs, outputs, name, **attributes))
        return outputs

    def tensor(self, name: str, value: Tensor) -> str:
        proto = TensorProto(
            name=self._unique(name), dims=value.shape, data_type=ONNX_TYPE[value.dtype]
        )
        if self.earlier and value.is_meta:
            raw = memoryview(self.earlier.like(proto))
        else:
            raw = value.contiguous().view(-1).view(torch.uint8).numpy().data
        if raw.nbytes <= _INLINE_BYTES:
            proto.raw_data = raw.tobytes()
        else:
            self._data.write(bytes(-self._data.tell() % _ALIGNMENT))
            proto.data_location = TensorProto.EXTERNAL
            place = {"location": DATA_FILE, "offset": self._data.tell(), "length": raw.nbytes}
            for key, entry in place.items():
                proto.external_data.add(key=key, value=str(entry))
            self._data.write(raw)
        self._initializers[proto.name] = proto
        return proto.name

    def integers(self, *values: int) -> str:
        name = "integers/" + "_".join(map(str, values))
        return name if name in self._initializers else self.tensor(name, torch.tensor(values))

    def cast(self, scope: str, value: str, dtype: torch.dtype) -> str:
        return self.op(scope, "Cast", value, to=ONNX_TYPE[dtype])

    def finish(
        self,
        component: Component,
        results: Sequence[str],
        opset: int,
        swaps: Mapping[str, str] | None = None,
    ) -> ModelProto:
        """A model of what `results` need. `swaps` has the values to read in place of others."""
        swaps, needed = swaps or {}, set(results)
        nodes = [
            helper.make_node("Identity", [result], [name], f"{name}/Identity")
            for name, result in zip(component.outputs, results, strict=True)
        ][::-1]
        for written in reversed(self._nodes):
            if not needed.isdisjoint(written.output):
                nodes.append(node := copy(written))
                node.input[:] = [swaps.get(name, name) for name in node.input]
                needed.update(node.input)

        def declared(tensors: Mapping[str, Axes]) -> list[Any]:
            return [
                helper.make_tensor_value_info(name, ONNX_TYPE[component.dtype(name)], axes)
                for name, axes in tensors.items()
            ]

        graph = helper.make_graph(
            nodes[::-1],
            component.name,
            declared(component.inputs),
            declared(component.outputs),
            [tensor for name, tensor in self._initializers.items() if name in needed],
        )
        return helper.make_model(
            graph,
            ir_version=10,
            opset_imports=[helper.make_opsetid("", opset)],
            producer_name="bytefusion",
            producer_version=__version__,
        )

    def _unique(self, name: str) -> str:
        self._uses[name] += 1
        return name if self._uses[name] == 1 else f"{name}_{self._uses[name] - 1}"
