"""The forms in which LoRA, LyCORIS and PEFT files store a change to one tensor.

Every tensor is treated as a matrix with one row for each output channel. A convolution's kernel
is flattened into the columns.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Set

import torch
from torch import Tensor

Shape = tuple[int, ...]
Shapes = Mapping[str, Shape]  # of one layer's tensors in the file, by role
Loader = Callable[[str], Tensor]  # returns the tensor of a role in FP32


class Factorization(ABC):
    """A constructor raises KeyError for a missing role, and ValueError for inconsistent shapes."""

    roles: frozenset[str]  # those that it reads
    shape: Shape  # (rows, columns) of the difference
    rank: int | None = None  # alpha is divided by it; without one, alpha is not a scale

    @abstractmethod
    def compute_difference(self, base: Tensor, load: Loader) -> Tensor:
        """Return the unscaled matrix to add to `base`, the checkpoint's tensor in any dtype."""

    def accumulate(self, matrix: Tensor, base: Tensor, load: Loader, scale: float) -> None:
        """Add `scale` times the difference to `matrix` in place."""
        matrix.add_(self.compute_difference(base, load), alpha=scale)

    def matches_shape(self, tensor_shape: Shape) -> bool:
        return self.shape == _get_matrix_shape(tensor_shape)

    def is_zero(self, zero_roles: Set[str]) -> bool:
        """Return whether the difference is zero, given the roles whose tensors are all zeros."""
        return not self.roles.isdisjoint(zero_roles)


class Dense(Factorization):
    """A matrix that is stored whole: a full difference, or that of a norm or a bias."""

    def __init__(self, shapes: Shapes, role: str) -> None:
        self._role = role
        self.roles = frozenset([role])
        self.shape = _get_matrix_shape(shapes[role])

    def compute_difference(self, base: Tensor, load: Loader) -> Tensor:
        return load(self._role).reshape(self.shape)


class LowRank(Factorization):
    """`up @ down`. If the role `core` is present, it is a Tucker core that holds the kernel.

    LoHa and LoKr store `up` transposed beside a core, which `transposes_up` states.
    """

    def __init__(
        self, shapes: Shapes, up: str, down: str, core: str = "", transposes_up: bool = False
    ) -> None:
        self._up, self._down = up, down
        self._core = core if core in shapes else None
        self._is_up_transposed = transposes_up and core in shapes
        self.roles = frozenset(filter(None, (up, down, self._core)))
        _validate(min(len(shapes[role]) for role in self.roles) > 1)
        row_count, up_rank = _get_matrix_shape(shapes[up])
        if self._is_up_transposed:
            row_count, up_rank = up_rank, row_count
        self.rank, column_count = _get_matrix_shape(shapes[down])
        core_shape = shapes.get(core, (self.rank, self.rank))
        _validate(core_shape[:2] == (up_rank, self.rank))
        self.shape = row_count, column_count * math.prod(core_shape[2:])

    def load_factors(self, load: Loader) -> tuple[Tensor, Tensor]:
        """Return the up and down matrices, with any core multiplied into the second."""
        up, down = load(self._up).flatten(1), load(self._down).flatten(1)
        if self._core:
            down = torch.einsum("ab...,bi->ai...", load(self._core), down).flatten(1)
        return up.T if self._is_up_transposed else up, down

    def compute_difference(self, base: Tensor, load: Loader) -> Tensor:
        return torch.mm(*self.load_factors(load))

    def accumulate(self, matrix: Tensor, base: Tensor, load: Loader, scale: float) -> None:
        matrix.addmm_(*self.load_factors(load), alpha=scale)  # allocates no full-size difference


class Hadamard(Factorization):
    """LoHa: the elementwise product of two low-rank matrices."""

    def __init__(self, shapes: Shapes) -> None:
        self._first, self._second = (
            LowRank(shapes, f"hada_w{n}_a", f"hada_w{n}_b", f"hada_t{n}", transposes_up=True)
            for n in (1, 2)
        )
        _validate(self._first.shape == self._second.shape)
        self.roles = self._first.roles | self._second.roles
        self.shape = self._first.shape
        self.rank = self._first.rank

    def compute_difference(self, base: Tensor, load: Loader) -> Tensor:
        first = self._first.compute_difference(base, load)
        return first.mul_(self._second.compute_difference(base, load))


class Kronecker(Factorization):
    """LoKr: the Kronecker product of two matrices, each stored whole or in low rank."""

    def __init__(self, shapes: Shapes) -> None:
        self._first, self._second = (
            Dense(shapes, f"lokr_w{n}")
            if f"lokr_w{n}" in shapes
            else LowRank(shapes, f"lokr_w{n}_a", f"lokr_w{n}_b", f"lokr_t{n}", transposes_up=True)
            for n in (1, 2)
        )
        self.roles = self._first.roles | self._second.roles
        self.shape = tuple(map(math.prod, zip(self._first.shape, self._second.shape, strict=True)))
        self.rank = self._second.rank or self._first.rank

    def compute_difference(self, base: Tensor, load: Loader) -> Tensor:
        first = self._first.compute_difference(base, load)
        return torch.kron(first, self._second.compute_difference(base, load))


class Generalized(Factorization):
    """GLoRA: `base @ A + B`, where A mixes the input channels, and A and B have low rank."""

    def __init__(self, shapes: Shapes) -> None:
        a_rows, a_columns = _get_matrix_shape(shapes["a1"])
        # Early LyCORIS releases stored the down matrices as a1 and b1.
        is_swapped = a_rows < a_columns and shapes["b1"][0] == a_rows
        up, down = ("2", "1") if is_swapped else ("1", "2")
        self._input_mix = LowRank(shapes, f"a{up}", f"a{down}")
        self._offset = LowRank(shapes, f"b{up}", f"b{down}", "bm")
        self.roles = self._input_mix.roles | self._offset.roles
        self.shape = self._offset.shape
        self.rank = self._input_mix.rank

    def compute_difference(self, base: Tensor, load: Loader) -> Tensor:
        up, down = self._input_mix.load_factors(load)
        reduced = torch.einsum("oi...,ir->or...", base.float(), up)
        mixed = torch.einsum("or...,ri->oi...", reduced, down).flatten(1)
        return mixed + self._offset.compute_difference(base, load)

    def matches_shape(self, tensor_shape: Shape) -> bool:
        has_input_size = self._input_mix.shape == tensor_shape[1:2] * 2
        return has_input_size and super().matches_shape(tensor_shape)

    def is_zero(self, zero_roles: Set[str]) -> bool:
        return self._input_mix.is_zero(zero_roles) and self._offset.is_zero(zero_roles)


class ChannelScale(Factorization):
    """(IA)^3: each input channel (`axis` 1) or output channel (`axis` 0) is scaled by `1 + ia3`."""

    roles = frozenset(["ia3", "on_input"])

    def __init__(self, shapes: Shapes, axis: int) -> None:
        self._axis = axis
        self.shape = (math.prod(shapes["ia3"]),)

    def compute_difference(self, base: Tensor, load: Loader) -> Tensor:
        scales = load("ia3").reshape(-1, *[1] * (base.ndim - self._axis - 1))
        return (base.float() * scales).reshape(len(base), -1)

    def matches_shape(self, tensor_shape: Shape) -> bool:
        return self.shape == tensor_shape[self._axis : self._axis + 1]

    def is_zero(self, zero_roles: Set[str]) -> bool:
        return "ia3" in zero_roles


class Orthogonal(Factorization):
    """Diag-OFT and BOFT: blocks of output channels are rotated, and then optionally rescaled.

    `oft_blocks` has shape (blocks, size, size), and in BOFT a leading axis of butterfly stages.
    A positive `alpha` limits the norm of the rotations' generators, per output channel.
    """

    def __init__(self, shapes: Shapes, alpha: float) -> None:
        _validate(len(shapes["oft_blocks"]) in (3, 4))
        *stage_axis, block_count, block_size, block_width = shapes["oft_blocks"]
        row_count = block_count * block_size
        _validate(block_size == block_width)
        _validate(math.prod(shapes.get("rescale", (row_count,))) == row_count)
        if stage_axis:
            _validate(block_size % 2 == 0 and block_count % 2 ** (stage_axis[0] - 1) == 0)
        self._max_norm = alpha * row_count
        self.roles = frozenset(shapes.keys() & {"oft_blocks", "rescale"})
        self.shape = (row_count,)

    def compute_difference(self, base: Tensor, load: Loader) -> Tensor:
        original = base.float().reshape(len(base), -1)
        rotations = self._compute_rotations(load("oft_blocks"))
        if rotations.ndim == 3:
            blocks = original.reshape(*rotations.shape[:2], -1)
            rotated = (rotations.mT @ blocks).flatten(0, 1)
        else:
            rotated = _apply_butterfly(rotations, original)
        if "rescale" in self.roles:
            rotated = rotated * load("rescale").reshape(-1, 1)
        return rotated - original

    def matches_shape(self, tensor_shape: Shape) -> bool:
        return self.shape == tensor_shape[:1]

    def is_zero(self, zero_roles: Set[str]) -> bool:
        return "oft_blocks" in zero_roles and "rescale" not in self.roles

    def _compute_rotations(self, blocks: Tensor) -> Tensor:
        """Return the Cayley transform of each block's skew-symmetric part."""
        skew = blocks - blocks.mT
        norm = float(skew.norm())
        if 0 < self._max_norm < norm:
            skew = skew * (self._max_norm / norm)
        identity = torch.eye(skew.shape[-1], device=skew.device)
        rotations: Tensor = torch.linalg.solve(identity - skew, identity + skew)
        return rotations


def create_factorization(shapes: Shapes, scalars: Mapping[str, float]) -> Factorization:
    """Return the factorization that a layer's roles describe.

    `scalars` has the value of each role with one element. Raises as the constructors do.
    """
    if any(role.startswith("hada_") for role in shapes):
        return Hadamard(shapes)
    if any(role.startswith("lokr_") for role in shapes):
        return Kronecker(shapes)
    if shapes.keys() & {"a1", "a2", "b1", "b2"}:
        return Generalized(shapes)
    if "oft_blocks" in shapes:
        return Orthogonal(shapes, scalars.get("alpha", 0))
    if "on_input" in shapes:
        return ChannelScale(shapes, axis=int(bool(scalars["on_input"])))
    for role in ("diff", "bias_diff"):
        if role in shapes:
            return Dense(shapes, role)
    return LowRank(shapes, "up", "down", "mid")


def _apply_butterfly(rotations: Tensor, matrix: Tensor) -> Tensor:
    """Apply each stage's block rotations to interleaved rows, whose distance doubles each stage."""
    _, block_count, block_size, _ = rotations.shape
    column_count = matrix.shape[1]
    for stage_index, stage_rotations in enumerate(rotations):
        distance = block_size // 2 * 2**stage_index
        interleaved = matrix.reshape(-1, 2, distance, column_count).transpose(1, 2)
        rotated = stage_rotations @ interleaved.reshape(block_count, block_size, column_count)
        matrix = rotated.reshape(-1, distance, 2, column_count).transpose(1, 2).flatten(0, 2)
    return matrix


def _get_matrix_shape(shape: Shape) -> tuple[int, int]:
    _validate(len(shape) > 0)
    return shape[0], math.prod(shape[1:])


def _validate(is_consistent: bool) -> None:
    if not is_consistent:
        raise ValueError("the shapes are inconsistent")
