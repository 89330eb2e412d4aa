"""Triton kernels for NVIDIA GPUs. Only `gpu.py` can be imported without Triton."""
