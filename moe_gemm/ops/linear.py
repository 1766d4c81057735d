"""What a dense product computes, and on which operands."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from moe_gemm.formats.base import Matrix, WeightFormat, parts_of
from moe_gemm.formats.nvfp4_fragments import NVFP4_FRAGMENTS
from moe_gemm.formats.packing import Packed, Packing
from moe_gemm.formats.registry import FORMATS


@dataclass(frozen=True)
class LinearProblem:
    """`[T, k]` in `dtype` times the transpose of `[n, k]`. `weights` is a format or a dtype."""

    n: int
    k: int
    weights: str
    dtype: str
    out_dtype: str
    biased: bool = False

    @property
    def format(self) -> WeightFormat | None:
        """That of quantised weights; None for a plain tensor."""
        return FORMATS.get(self.weights)

    @property
    def weight_bytes(self) -> float:
        """The size of the whole matrix."""
        each = (
            self.format.bytes_per_weight if self.format else getattr(torch, self.weights).itemsize
        )
        return self.n * self.k * each


class Operands(NamedTuple):
    """All are contiguous, and aligned to 16 bytes.

    Attributes:
        weight: `[n, k]`, or the data of a quantised matrix's packing.
        scales: That packing's scales, or None.
        bias: `[n]`, in the weight's dtype; with a quantised matrix, in float32.
    """

    weight: torch.Tensor
    scales: torch.Tensor | None
    bias: torch.Tensor | None


DENSE_PACKINGS: dict[str, Packing[Any]] = {"nvfp4": NVFP4_FRAGMENTS}
"""By format, the one packing that every family's dense product reads."""


def pack_operands(weights: str, matrix: Matrix, bias: torch.Tensor | None = None) -> Operands:
    """Packs a quantised `[n, k]` matrix of a named format."""
    with torch.no_grad():
        data, scales = DENSE_PACKINGS[weights].pack([matrix[None]])
    return Operands(data[0], scales[0], bias)


def unpack_operands(weights: str, operands: Operands, n: int, k: int) -> Matrix:
    """The row-major matrix that `pack_operands` was given."""
    assert operands.scales is not None
    packed = Packed(operands.weight[None], operands.scales[None])
    (matrices,) = DENSE_PACKINGS[weights].unpack(packed, 1, n, k)
    return FORMATS[weights].from_parts(part[0].contiguous() for part in parts_of(matrices))


Multiply = Callable[[torch.Tensor, Operands], torch.Tensor]
"""Returns a new `[T, n]`. x is not empty, is on the current device, and is contiguous or passes
`launch.has_aligned_rows`; the latter always holds if k is a multiple of 8."""
