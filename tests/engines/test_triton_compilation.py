"""Compiles every Triton launch of full-size SDXL for GPUs that are absent."""

import os
from pathlib import Path

import pytest
import torch

from bytefusion.engines.pytorch.trace import listen_to_launches
from bytefusion.graphs.parts import PROMPT
from bytefusion.models.components import Shapes
from full_size_network import GPUS, create_inputs, create_network

pytest.importorskip("triton")
from bytefusion.engines.pytorch.kernels.ops import TritonOps
from offline_compiler import compile_launches, get_resources

META = torch.device("meta")
DTYPES = {"fp16": torch.half, "int8": torch.int8, "fp8": torch.float8_e4m3fn}
LAUNCH_SEQUENCE = Path(__file__).with_name("launches_sm90_fp8.txt")
# The instructions that multiply in 8 bits on tensor cores.
INSTRUCTIONS = {"int8": "s32.s8.s8", "fp8": "f32.e4m3.e4m3"}


def compile_network(name, gpu, precision, sizes):
    """Return the distinct kernels that the engine launches at each of the latent `sizes`."""
    component, network = create_network(name, DTYPES[precision], TritonOps(gpu), META)
    kernels = []
    for height, width in sizes:
        inputs = create_inputs(component, Shapes(2 if name == "unet" else 1, height, width), META)
        with compile_launches(gpu) as launches:
            if PROMPT in inputs:
                network.project_prompt(inputs)
                network.run_halves(inputs, is_zero_negative=True)
            else:
                network.run(inputs)
        kernels.append({launch.kernel for launch in launches})
    return kernels


@pytest.mark.parametrize(
    ("target", "precision"),
    [
        (target, precision)
        for target in GPUS
        for precision in DTYPES
        if (target, precision) not in {("sm75", "int8"), ("sm75", "fp8"), ("sm80", "fp8")}
    ],
)
def test_kernels_fit_the_gpu_without_spills(target, precision):
    gpu = GPUS[target]
    (kernels,) = compile_network("unet", gpu, precision, [(128, 128)])
    if precision != "fp8":  # the decoder has no FP8 recipe
        kernels |= compile_network("vae_decoder", gpu, precision, [(128, 128)])[0]
    for kernel in kernels:
        resources = get_resources(kernel)
        assert resources.spill_bytes == 0, kernel.name
        assert resources.shared_memory_bytes <= gpu.shared_memory_bytes, kernel.name
    gemms = [kernel for kernel in kernels if "gemm" in kernel.name]
    assert bool(gemms) == (precision != "fp16")
    assert all(INSTRUCTIONS[precision] in kernel.asm["ptx"] for kernel in gemms)
    uses_tma = any("cp.async.bulk.tensor" in kernel.asm["ptx"] for kernel in kernels)
    assert uses_tma == (target == "sm90")


@pytest.mark.parametrize(("name", "precision"), [("unet", "fp8"), ("vae_decoder", "fp16")])
def test_other_image_sizes_need_no_new_kernel(name, precision):
    sizes = [(128, 128), (96, 168), (104, 152), (144, 112)]
    square, *others = compile_network(name, GPUS["sm90"], precision, sizes)
    assert [[kernel.name for kernel in kernels - square] for kernels in others] == [[]] * 3


def test_launch_sequence_is_the_recorded_one():
    """After a deliberate change, run this test with UPDATE_LAUNCHES=1 and review the diff."""
    gpu = GPUS["sm90"]
    component, network = create_network("unet", DTYPES["fp8"], TritonOps(gpu), META)
    inputs = create_inputs(component, Shapes(2, 128, 128), META)
    lines = []

    def record(_work, modules, operator, precision, library):
        kernels = [f"{launch.kernel.name}{launch.grid}".replace(" ", "") for launch in launches]
        fields = [operator, precision, *(kernels or [library]), *modules[:1]]
        lines.append(" ".join(filter(None, fields)))
        launches.clear()

    with compile_launches(gpu) as launches:
        network.project_prompt(inputs)
        launches.clear()
        with listen_to_launches(record):
            network.run(inputs)
    if os.environ.get("UPDATE_LAUNCHES") == "1":
        LAUNCH_SEQUENCE.write_text("\n".join(lines) + "\n")
    assert lines == LAUNCH_SEQUENCE.read_text().splitlines()
