"""The MXFP4 format: 4-bit e2m1 codes, and a power-of-two scale per 32 of them."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from typing_extensions import override

from moe_gemm._checks import check_tensor
from moe_gemm.formats import e2m1, e4m3
from moe_gemm.formats.base import (
    Allocator,
    Matrix,
    QuantizedTensor,
    WeightFormat,
    check_quantizable,
)
from moe_gemm.formats.folding import check_folding

BLOCK = 32
BIAS = 127
"""A scale byte b stands for 2^(b - BIAS)."""
MAX_SCALE_BYTE = 252
"""Under a larger one, the largest code is beyond float32. 255 is NaN."""
TOP_FOLDED_EXPONENT = 6
"""W4A8 takes each row's largest scale to this power of two, where 6 times it still fits e4m3."""


@dataclass(frozen=True, eq=False)
class MXFP4Tensor(QuantizedTensor):
    """Matrices whose values are `code * 2 ** (block_scale - 127)`.

    Attributes:
        codes: uint8 `[..., N, K/2]`, the even element in the low nibble.
        block_scales: uint8 `[..., N, K/32]`. A float8_e8m0fnu tensor is viewed as its bytes.
    """

    codes: torch.Tensor
    block_scales: torch.Tensor

    def __post_init__(self) -> None:
        check_tensor("codes", self.codes, (torch.uint8,))
        if self.codes.ndim < 2 or self.codes.shape[-1] % (BLOCK // 2):
            raise ValueError(
                f"codes must be [..., N, K/2] with K a multiple of {BLOCK}, "
                f"got shape {list(self.codes.shape)}"
            )
        shape = (*self.shape[:-1], self.shape[-1] // BLOCK)
        dtypes = torch.uint8, torch.float8_e8m0fnu
        check_tensor("block_scales", self.block_scales, dtypes, shape, self.device)
        if self.block_scales.dtype != torch.uint8:
            object.__setattr__(self, "block_scales", self.block_scales.view(torch.uint8))

    @property
    @override
    def shape(self) -> torch.Size:
        return torch.Size((*self.codes.shape[:-1], 2 * self.codes.shape[-1]))

    @override
    def dequantize(self) -> torch.Tensor:
        blocks = e2m1.decode(self.codes).reshape(*self.block_scales.shape, BLOCK)
        return blocks.mul_(scale_values(self.block_scales)[..., None]).reshape(self.shape)

    def nonzero_blocks(self) -> torch.Tensor:
        """Whether each block has a code that is not zero."""
        return e2m1.nonzero_blocks(self.codes, BLOCK)

    def scales_in_use(self) -> torch.Tensor:
        """The scale bytes, with zero for a block of zeros, whose scale means nothing."""
        return self.block_scales * self.nonzero_blocks()


def scale_values(scale_bytes: torch.Tensor) -> torch.Tensor:
    """What scale bytes stand for, in float32."""
    return scale_bytes.view(torch.float8_e8m0fnu).float()


def top_scale_bytes(matrix: MXFP4Tensor) -> torch.Tensor:
    """`[..., N, 1]`: each row's largest scale, raised so that `row_factors` stays normal."""
    return matrix.scales_in_use().amax(-1, keepdim=True).clamp(min=TOP_FOLDED_EXPONENT + 1)


def row_factors(matrix: MXFP4Tensor) -> torch.Tensor:
    """`[..., N, 1]`: the power of two that W4A8 takes out of a row, for the rest to fit e4m3."""
    return scale_values(top_scale_bytes(matrix) - TOP_FOLDED_EXPONENT)


def _quantize_matrix(matrix: torch.Tensor) -> MXFP4Tensor:
    blocks = matrix.float().unflatten(-1, (-1, BLOCK))
    largest = blocks.abs().amax(-1, keepdim=True)
    # By a tensor: on a GPU, torch multiplies by a number's reciprocal.
    least_scale = largest / torch.full_like(largest, e2m1.MAX_CODE)
    scales = e4m3.power_of_two_above(
        least_scale.clamp(e4m3.LEAST_SCALE, 2.0 ** (MAX_SCALE_BYTE - BIAS))
    )
    scale_bytes = (scales.view(torch.int32) >> 23).where(largest > 0, 0)
    return MXFP4Tensor(e2m1.encode((blocks / scales).flatten(-2)), scale_bytes[..., 0].byte())


def quantize_mxfp4(tensor: torch.Tensor) -> MXFP4Tensor:
    """Quantises `[..., N, K]` to nearest even, under the least scales that clip nothing."""
    return MXFP4.quantize(tensor)


class MXFP4Format(WeightFormat):
    """A matrix is an `MXFP4Tensor`."""

    name, title, holder = "mxfp4", "MXFP4", "an MXFP4Tensor (see quantize_mxfp4)"
    part_names = MXFP4Tensor.__match_args__
    bytes_per_weight = 1 / 2 + 1 / BLOCK
    precisions = ("w4a16", "w4a8")
    auto_precisions = ("w4a16",)
    size_multiple = shard_multiple = BLOCK
    needs_bfloat16 = True

    @override
    def holds(self, matrix: object) -> bool:
        return isinstance(matrix, MXFP4Tensor)

    @override
    def from_parts(self, parts: Iterable[torch.Tensor]) -> MXFP4Tensor:
        return MXFP4Tensor(*parts)

    @override
    def blank(self, shape: tuple[int, ...], allocate: Allocator) -> MXFP4Tensor:
        *rows, width = shape
        return MXFP4Tensor(
            allocate((*rows, width // 2), dtype=torch.uint8),
            allocate((*rows, width // BLOCK), dtype=torch.uint8),
        )

    @override
    def quantize(self, tensor: torch.Tensor) -> MXFP4Tensor:
        check_quantizable(tensor, BLOCK)
        return self._quantize_each(tensor, _quantize_matrix)

    @override
    def validate(self, name: str, matrix: Matrix) -> None:
        assert isinstance(matrix, MXFP4Tensor)
        scale_bytes = matrix.block_scales
        if scale_bytes.numel() and int(scale_bytes.max()) > MAX_SCALE_BYTE:
            index = (scale_bytes > MAX_SCALE_BYTE).nonzero()[0].tolist()
            raise ValueError(
                f"{name}.block_scales must be neither NaN nor beyond float32's range (bytes 0 to "
                f"{MAX_SCALE_BYTE}), got byte {int(scale_bytes[tuple(index)])} at {index}"
            )

    @override
    def check_precision(self, name: str, matrix: Matrix, precision: str) -> None:
        assert isinstance(matrix, MXFP4Tensor)
        if precision == "w4a8":
            scale_bytes = matrix.block_scales
            largest = scale_values(scale_bytes.amax((1, 2)))
            check_folding(name, matrix, self, largest, lambda i: scale_values(scale_bytes[i]))

    @override
    def multiplied(self, matrix: Matrix, precision: str) -> torch.Tensor:
        assert isinstance(matrix, MXFP4Tensor)
        values = matrix.dequantize()
        return e4m3.rounded(values, row_factors(matrix)) if precision == "w4a8" else values


MXFP4 = MXFP4Format()
