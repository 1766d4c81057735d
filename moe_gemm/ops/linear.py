"""What a dense product computes, and on which operands."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch

from moe_gemm.formats.base import Matrix, WeightFormat, parts_of
from moe_gemm.formats.packings.base import Packed, Packing
from moe_gemm.formats.packings.fp8_rows import FP8_ROWS
from moe_gemm.formats.packings.fp12_fragments import FP12_FRAGMENTS
from moe_gemm.formats.packings.int4_fragments import INT4_FRAGMENTS
from moe_gemm.formats.packings.mxfp4_fragments import MXFP4_FRAGMENTS
from moe_gemm.formats.packings.nvfp4_fragments import NVFP4_FRAGMENTS
from moe_gemm.formats.precisions import PRECISIONS, InputFormat
from moe_gemm.formats.registry import FORMATS


@dataclass(frozen=True)
class LinearProblem:
    """`[T, k]` in `dtype` times the transpose of `[n, k]`. `weights` is a format or a dtype.

    Only quantised weights have a `precision`. By default it is the one that leaves x as it is.
    """

    n: int
    k: int
    weights: str
    dtype: str
    out_dtype: str
    biased: bool = False
    precision: str = ""

    def __post_init__(self) -> None:
        if self.format and not self.precision:
            object.__setattr__(self, "precision", self.format.auto_precisions[-1])

    @classmethod
    def of(cls, n: int, k: int, weights: str, dtype: str, in_float32: bool, **options: Any) -> Self:
        """The problem of a call with x in `dtype`, which some formats take only as bfloat16."""
        is_rounded = dtype == "float16" and weights in FORMATS and FORMATS[weights].needs_bfloat16
        dtypes = "bfloat16" if is_rounded else dtype, "float32" if in_float32 else dtype
        return cls(n, k, weights, *dtypes, **options)

    @property
    def inputs(self) -> InputFormat:
        """What x is rounded to."""
        return PRECISIONS[self.precision].inputs if self.precision else InputFormat()

    @property
    def format(self) -> WeightFormat | None:
        """The format of quantised weights, or None for a plain tensor."""
        return FORMATS.get(self.weights)

    @property
    def weight_bytes(self) -> float:
        """The size of the whole matrix."""
        each = (
            self.format.bytes_per_weight if self.format else getattr(torch, self.weights).itemsize
        )
        return self.n * self.k * each


class Operands(NamedTuple):
    """The tensors of a dense product, which are contiguous and aligned to 16 bytes.

    Attributes:
        weight: `[n, k]`, or the data of a quantised matrix's packing.
        scales: That packing's scales, or None.
        bias: `[n]`, in the weight's dtype; with a quantised matrix, in float32.
    """

    weight: torch.Tensor
    scales: torch.Tensor | None
    bias: torch.Tensor | None


DENSE_PACKINGS: dict[str, Packing[Any]] = {
    "nvfp4": NVFP4_FRAGMENTS,
    "mxfp4": MXFP4_FRAGMENTS,
    **INT4_FRAGMENTS,
    **FP8_ROWS,
    "fp12": FP12_FRAGMENTS,
}
"""By format, the one packing that every family's dense product reads."""
_PRECISIONS = ("w4a16", "w8a16", "w8a8", "w12a16")


def dense_precisions(weights: WeightFormat | None) -> list[str]:
    """The precisions in which the dense product multiplies a format. Plain weights have none."""
    return [name for name in _PRECISIONS if weights and name in weights.precisions]


def pack_operands(weights: str, matrix: Matrix, bias: torch.Tensor | None = None) -> Operands:
    """Packs a quantised `[n, k]` matrix of a named format."""
    packing = DENSE_PACKINGS[weights]
    if matrix.device.type != "meta":
        packing.validate("weight", matrix[None])
    with torch.no_grad():
        data, scales = packing.pack([matrix[None]])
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
