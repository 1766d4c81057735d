"""The FP12 format: bfloat16 with only four exponent bits, under a power of two for each row.

A trained row hardly uses more. A weight within 2^-14 of its row's largest keeps every bit, and a
smaller one is off by at most 2^-22 of that largest.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from typing_extensions import override

from moe_gemm._checks import check_tensor
from moe_gemm.formats import nibbles
from moe_gemm.formats.base import (
    Allocator,
    Matrix,
    QuantizedTensor,
    WeightFormat,
    check_elements,
    check_quantizable,
)

K_MULTIPLE = 16
TOP_EXPONENT = 15
"""The exponent field of a row's largest weight."""
MAX_SHIFT = 254 - TOP_EXPONENT
"""Under a larger one, that weight would be beyond bfloat16's range."""
_TOP_BINADE = 2.0 ** (TOP_EXPONENT - 127)
_BFLOAT16_MAX = torch.finfo(torch.bfloat16).max


def _row_binades(shifts: torch.Tensor) -> torch.Tensor:
    """The power of two at or below each row's largest weight, in float32."""
    return (shifts.int() + TOP_EXPONENT << 23).view(torch.float32)


@dataclass(frozen=True, eq=False)
class FP12Tensor(QuantizedTensor):
    """Matrices whose values are a bfloat16 with its top four exponent bits zero, times 2^shift.

    Attributes:
        codes: uint8 `[..., N, K]`, that bfloat16's low byte.
        high_bits: uint8 `[..., N, K/2]`, its sign and then its three other exponent bits. The even
            element is in the low four bits.
        shifts: uint8 `[..., N, 1]`, from 0 to 239.
    """

    codes: torch.Tensor
    high_bits: torch.Tensor
    shifts: torch.Tensor

    def __post_init__(self) -> None:
        check_tensor("codes", self.codes, (torch.uint8,))
        if self.codes.ndim < 2 or self.codes.shape[-1] % K_MULTIPLE:
            raise ValueError(
                f"codes must be [..., N, K] with K a multiple of {K_MULTIPLE}, "
                f"got shape {list(self.codes.shape)}"
            )
        *rows, width = self.shape
        check_tensor("high_bits", self.high_bits, (torch.uint8,), (*rows, width // 2), self.device)
        check_tensor("shifts", self.shifts, (torch.uint8,), (*rows, 1), self.device)

    @property
    @override
    def shape(self) -> torch.Size:
        return self.codes.shape

    @override
    def dequantize(self) -> torch.Tensor:
        pairs = torch.stack([self.codes, high_bytes(self.high_bits)], -1).flatten(-2)
        # Two steps, since 2^shift itself may be beyond float32.
        relative = pairs.view(torch.bfloat16).float().mul_(1 / _TOP_BINADE)
        return relative.mul_(_row_binades(self.shifts))


def high_bytes(high_bits: torch.Tensor) -> torch.Tensor:
    """Expands an `FP12Tensor`'s `high_bits` to the high byte of each bfloat16."""
    values = nibbles.split(high_bits)
    return (values | values << 4) & 0x87


def high_bits_of(high: torch.Tensor) -> torch.Tensor:
    """The inverse of `high_bytes`."""
    return nibbles.join((high | high >> 4) & 15)


def _quantize_matrix(matrix: torch.Tensor) -> FP12Tensor:
    values = matrix.float().clamp(-_BFLOAT16_MAX, _BFLOAT16_MAX)
    # Rounding may carry the largest weight into the next binade.
    exponents = values.abs().amax(-1, keepdim=True).bfloat16().view(torch.int16) >> 7
    shifts = (exponents - TOP_EXPONENT).clamp(min=0).byte()
    rounded = values.div_(_row_binades(shifts)).mul_(_TOP_BINADE).bfloat16().contiguous()
    pairs = rounded.view(torch.uint8)
    return FP12Tensor(pairs[..., 0::2], high_bits_of(pairs[..., 1::2]), shifts)


def quantize_fp12(tensor: torch.Tensor) -> FP12Tensor:
    """Rounds `[..., N, K]` to nearest even, which leaves nearly every bfloat16 weight as it is."""
    return FP12.quantize(tensor)


class FP12Format(WeightFormat):
    """A matrix is an `FP12Tensor`."""

    name, title, holder = "fp12", "FP12", "an FP12Tensor (see quantize_fp12)"
    part_names = FP12Tensor.__match_args__
    bytes_per_weight = 1.5
    precisions = auto_precisions = ("w12a16",)
    needs_bfloat16 = True

    @override
    def holds(self, matrix: object) -> bool:
        return isinstance(matrix, FP12Tensor)

    @override
    def from_parts(self, parts: Iterable[torch.Tensor]) -> FP12Tensor:
        return FP12Tensor(*parts)

    @override
    def blank(self, shape: tuple[int, ...], allocate: Allocator) -> FP12Tensor:
        *rows, width = shape
        return FP12Tensor(
            *(allocate((*rows, n), dtype=torch.uint8) for n in (width, width // 2, 1))
        )

    @override
    def quantize(self, tensor: torch.Tensor) -> FP12Tensor:
        check_quantizable(tensor, K_MULTIPLE)
        return self._quantize_each(tensor, _quantize_matrix)

    @override
    def validate(self, name: str, matrix: Matrix) -> None:
        assert isinstance(matrix, FP12Tensor)
        shifts = matrix.shifts
        check_elements(f"{name}.shifts", shifts, shifts <= MAX_SHIFT, f"from 0 to {MAX_SHIFT}")


FP12 = FP12Format()
