"""The inspector's JSON, in the layouts that NVIDIA documents. No GPU wrote these."""

import json
from types import SimpleNamespace

import pytest

from bytefusion.engines.protocol import Work
from bytefusion.engines.tensorrt import TensorRT
from bytefusion.engines.tensorrt.listing import from_inspector
from bytefusion.precision import Precision

WORDS_OF_10 = {
    "Int8": "Thirty-two wide channel vectorized row major Int8 format",
    "Half": "Channel major FP16 format where channel % 8 == 0",
    "Float": "Row major linear FP32",
}
# Name, type, input types, ONNX nodes, and what it should be read as.
LAYERS = [
    ("Reformatting CopyNode", "Reformat", ["Float"], [], (Work.REFORMAT, Precision.FP32, ())),
    ("q", "Reformat", ["Half"], ["c/QuantizeLinear"], (Work.QUANTIZE, Precision.FP16, ("c",))),
    (
        "c",
        "CaskConvolution",
        ["Int8", "Half"],
        ["c/Conv", "r/Add"],
        (Work.MATRIX, Precision.INT8, ("c",)),
    ),
    ("k/MatMul+v/MatMul", "gemm", ["FP8"], [], (Work.MATRIX, Precision.FP8, ("k", "v"))),
    (
        "__myl_MulAdd_myl0_3",
        "kgen",
        ["Half"],
        ["k/MatMul", "k/DequantizeLinear"],
        (Work.QUANTIZE, Precision.FP16, ("k",)),
    ),
    (
        "_gemm_mha_v2_myl0_4",
        "kgen",
        ["Half"] * 3,
        ["a/MatMul_1", "a/Softmax", "a/MatMul"],
        (Work.ATTENTION, Precision.FP16, ("a",)),
    ),
    (
        "__myl_Fc_myl0_5",
        "fusion",
        ["BFloat16"],
        ["f/Gelu", "f.p/MatMul"],
        (Work.MATRIX, Precision.BF16, ("f.p",)),
    ),
    (
        "__myl_CastMeanSub_myl0_6",
        "kgen",
        ["Half"],
        ["n/LayerNormalization"],
        (Work.OTHER, Precision.FP16, ("n",)),
    ),
    (
        "__myl_MulSum_myl0_7",
        "kgen",
        ["Half"],
        ["tiny/MatMul"],
        (Work.MATRIX, Precision.FP16, ("tiny",)),
    ),
]


def inspected(version):
    def tensor(kind):
        if version == 10:
            return {"Name": "x", "Format/Datatype": WORDS_OF_10.get(kind, kind)}
        return {"Name": "x", "Datatype": kind, "Format": "Row major linear"}

    layers = [
        {
            "Name": name,
            "LayerType": kind,
            "Inputs": [tensor(own) for own in types],
            "Outputs": [tensor("Int8")],
            "Metadata": "\x1f".join(f"[ONNX Layer: {node}]" for node in nodes),
        }
        for name, kind, types, nodes, _ in LAYERS
    ]
    idle = [{"Name": kind, "LayerType": kind} for kind in ("signal", "wait", "NoOp", "shape_call")]
    return json.dumps({"Layers": idle + layers, "Bindings" if version == 10 else "I/O Tensors": []})


@pytest.mark.parametrize("version", [10, 11])
def test_both_versions_read_alike(version):
    found = [(k.work, k.precision, k.modules) for k in from_inspector(inspected(version))]
    assert found == [expected for *_, expected in LAYERS]


def test_times_meet_their_kernels_and_the_first_call_is_left_out(monkeypatch):
    calls = iter([[("c", ms), ("unknown", 2.0)] for ms in (99.0, 1.0, 3.0)])
    runner = SimpleNamespace(inspected=lambda: inspected(11), layer_times=lambda _: next(calls))
    monkeypatch.setattr(TensorRT, "load", lambda *_: runner)
    timed = TensorRT(None, None).time_kernels(None, None, {}, 2)
    assert [[(kernel.modules, ms) for kernel, ms in call] for call in timed] == [
        [(("c",), 1.0), ((), 2.0)],
        [(("c",), 3.0), ((), 2.0)],
    ]
