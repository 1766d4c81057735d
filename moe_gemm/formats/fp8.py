"""The FP8 formats: e4m3 codes, with a float32 scale per block, per row or per matrix."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch.nn.functional import pad
from typing_extensions import override

from moe_gemm._checks import alternatives, check_choice, check_tensor
from moe_gemm.formats import e4m3
from moe_gemm.formats.base import (
    Allocator,
    Matrix,
    QuantizedTensor,
    WeightFormat,
    check_elements,
    check_quantizable,
)
from moe_gemm.formats.geometry import cdiv

BLOCK = 128
_WHOLE = 1 << 62
_SPANS = {
    "block": (BLOCK, BLOCK),
    "channel": (1, _WHOLE),
    "tensor": (_WHOLE, _WHOLE),
    "group": (1, BLOCK),
}
"""The rows and the columns under one scale. Dispatchers send tokens in groups; no weights are."""


def scale_grid(granularity: str, rows: int, width: int) -> tuple[int, int]:
    """The last two sizes of the scales."""
    tall, wide = _SPANS[granularity]
    return 1 if tall == _WHOLE else cdiv(rows, tall), 1 if wide == _WHOLE else cdiv(width, wide)


def _spread(scales: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    """Repeats blocks' scales along an axis, unless they broadcast as they are."""
    if scales.shape[axis] in (1, size):
        return scales
    return scales.repeat_interleave(BLOCK, axis).narrow(axis, 0, size)


@dataclass(frozen=True, eq=False)
class FP8Tensor(QuantizedTensor):
    """Matrices whose values are `code * scale`.

    Attributes:
        codes: float8_e4m3fn `[..., N, K]`.
        scales: float32 multipliers. Their shape gives the granularity: `[..., ceil(N/128),
            ceil(K/128)]` for blocks, `[..., N, 1]` for channels, or `[..., 1, 1]` for the whole
            matrix. A layer's input may also have `[..., N, ceil(K/128)]`.
    """

    codes: torch.Tensor
    scales: torch.Tensor

    def __post_init__(self) -> None:
        check_tensor("codes", self.codes, (e4m3.DTYPE,))
        if self.codes.ndim < 2:
            raise ValueError(f"codes must be [..., N, K], got shape {list(self.codes.shape)}")
        check_tensor("scales", self.scales, (torch.float32,), None, self.device)
        if not any(map(self.has_granularity, _SPANS)):
            shapes = [f"{list(self._scales_shape(name))} ({name})" for name in _SPANS]
            raise ValueError(
                f"scales must have shape {alternatives(shapes)} to go with codes of shape "
                f"{list(self.shape)}, got {list(self.scales.shape)}"
            )

    def _scales_shape(self, granularity: str) -> tuple[int, ...]:
        *matrices, rows, width = self.shape
        return (*matrices, *scale_grid(granularity, rows, width))

    def has_granularity(self, granularity: str) -> bool:
        """Whether the scales have its shape. Those of a small matrix may have several."""
        return self.scales.shape == self._scales_shape(granularity)

    @property
    @override
    def shape(self) -> torch.Size:
        return self.codes.shape

    def row_scales(self) -> torch.Tensor:
        """The scales of each row, `[..., N, 1]` or `[..., N, ceil(K/128)]`."""
        return _spread(self.scales, -2, self.shape[-2]).expand(*self.shape[:-1], -1)

    @override
    def dequantize(self) -> torch.Tensor:
        return self.codes.float().mul_(_spread(self.row_scales(), -1, self.shape[-1]))


def _quantize_matrix(matrix: torch.Tensor, granularity: str) -> FP8Tensor:
    rows, width = matrix.shape
    tall, wide = map(min, _SPANS[granularity], matrix.shape)
    blocks = pad(matrix.float(), (0, -width % wide, 0, -rows % tall))
    blocks = blocks.unflatten(1, (-1, wide)).unflatten(0, (-1, tall))
    largest = blocks.abs().amax((1, 3), keepdim=True)
    scales = e4m3.scale_for(largest).where(largest > 0, 1.0)
    codes = e4m3.encode((blocks / scales).flatten(2).flatten(0, 1)[:rows, :width])
    return FP8Tensor(codes, scales[:, 0, :, 0])


class FP8Format(WeightFormat):
    """A matrix is an `FP8Tensor` of one granularity."""

    holder = "an FP8Tensor with block, channel or tensor scales (see quantize_fp8)"
    part_names = FP8Tensor.__match_args__
    bytes_per_weight = 1.0
    precisions = auto_precisions = ("w8a8", "w8a16")

    def __init__(self, name: str, granularity: str, shard_multiple: int = 16) -> None:
        self.name, self.granularity, self.shard_multiple = name, granularity, shard_multiple
        self.title = f"FP8 ({granularity} scales)"

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.name, self.granularity, self.shard_multiple)

    @override
    def holds(self, matrix: object) -> bool:
        return isinstance(matrix, FP8Tensor) and matrix.has_granularity(self.granularity)

    @override
    def from_parts(self, parts: Iterable[torch.Tensor]) -> FP8Tensor:
        return FP8Tensor(*parts)

    @override
    def blank(self, shape: tuple[int, ...], allocate: Allocator) -> FP8Tensor:
        *matrices, rows, width = shape
        return FP8Tensor(
            allocate(tuple(shape), dtype=e4m3.DTYPE),
            allocate((*matrices, *scale_grid(self.granularity, rows, width)), dtype=torch.float32),
        )

    @override
    def quantize(self, tensor: torch.Tensor) -> FP8Tensor:
        check_quantizable(tensor, 1)
        return self._quantize_each(tensor, lambda one: _quantize_matrix(one, self.granularity))

    @override
    def validate(self, name: str, matrix: Matrix) -> None:
        assert isinstance(matrix, FP8Tensor)
        check_elements(f"{name}.scales", matrix.scales, matrix.scales.isfinite(), "finite")
        # The two NaNs are the largest signed and the largest unsigned byte.
        signed, unsigned = matrix.codes.view(torch.int8), matrix.codes.view(torch.uint8)
        if signed.numel() and (signed.amax() == 0x7F) | (unsigned.amax() == 0xFF):
            index = (unsigned & 0x7F == 0x7F).nonzero()[0].tolist()
            raise ValueError(f"{name}.codes must not be NaN, got one at {index}")


FP8_BLOCK = FP8Format("fp8", "block", shard_multiple=BLOCK)
FP8_CHANNEL, FP8_TENSOR = FP8Format("fp8_channel", "channel"), FP8Format("fp8_tensor", "tensor")
FP8_FORMATS = FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR


def quantize_fp8(tensor: torch.Tensor, granularity: str = "block") -> FP8Tensor:
    """Quantises `[..., N, K]` with a scale per `block`, `channel` or `tensor`, to nearest even."""
    by_granularity = {weights.granularity: weights for weights in FP8_FORMATS}
    check_choice("granularity", granularity, tuple(by_granularity))
    return by_granularity[granularity].quantize(tensor)
