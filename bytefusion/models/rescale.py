"""An exact rescaling that brings a VAE's activations within FP16's range.

Everything that reads the residual stream is a GroupNorm, which ignores its scale, or a convolution
that carries it on. So dividing all that writes to the stream changes nothing else.
"""

from __future__ import annotations

import math
import re

from torch import nn

FP16_LARGEST = 65504
PROBE_SIDE = 128  # of the pictures that the peak is measured on
# The peak of SDXL's decoder grows at most with the picture's side, which can be 16 times that.
MARGIN = 32
_WRITES = re.compile(r"(conv_in|conv[12]|to_out\.0)\.(weight|bias)$")
_CARRIES = re.compile(r"(conv_shortcut|samplers\.0\.conv)\.bias$")


def divisor_for(peak: float) -> int:
    """A power of two, which FP16 divides by exactly."""
    return 1 << math.ceil(math.log2(max(peak * MARGIN / FP16_LARGEST, 1)))


def shrink_stream(vae: nn.Module, divisor: int) -> dict[str, int]:
    """Adjust the norms of a weightless `vae`. Returns what each tensor must be divided by."""
    for module in vae.modules():
        if isinstance(module, nn.GroupNorm):
            module.eps /= divisor**2
    return {
        name: divisor for name in vae.state_dict() if _WRITES.search(name) or _CARRIES.search(name)
    }
