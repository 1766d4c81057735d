"""FP8 with a scale per tensor, row or block, and MXFP8, under every producer's names."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from typing_extensions import override

from moe_gemm.checkpoint.files import CheckpointError
from moe_gemm.checkpoint.projection import Projection
from moe_gemm.checkpoint.readers.base import FLOAT_DTYPES, Layout, Reader, coarser
from moe_gemm.formats.base import WeightFormat
from moe_gemm.formats.fp8 import FP8Tensor
from moe_gemm.formats.geometry import cdiv
from moe_gemm.formats.registry import FORMATS

_SCALES = ("weight_scale_inv", "weight_scale", "scale_inv", "scale")
"""All are multipliers, whatever their names say."""
_LAYER_BLOCK = (128, 128)
_BLOCKS = (_LAYER_BLOCK, (1, 32), (32, 32), (64, 64), (1, 128))
_NAN_BITS = {"F8_E4M3": 0x7F, "F8_E5M2": 0x7C}
"""Codes that have all these bits set are not finite."""


class FP8Reader(Reader):
    """The scales' shape tells how many rows and columns each of them covers."""

    @staticmethod
    @override
    def claims(projection: Projection) -> bool:
        return projection.header(projection.codes).dtype in _NAN_BITS

    @property
    def _dtype(self) -> str:
        return self.projection.header(self.projection.codes).dtype

    @property
    def _scale_part(self) -> str:
        lost = (
            "weight_scale_inv" if self.projection.scheme.granularity == "block" else "weight_scale"
        )
        return self.projection.first(*_SCALES) or lost

    @property
    @override
    def title(self) -> str:
        kind = "FP8" if self._dtype == "F8_E4M3" else "e5m2 FP8"
        if self._block is None:
            return f"{kind} with a scale per tensor"
        if self._block == (1, self._sizes[1]):
            return f"{kind} with a scale per row"
        return f"{kind} in blocks of {self._block[0]} x {self._block[1]}"

    @property
    @override
    def format(self) -> WeightFormat | None:
        (rows, columns), block = self.shape, self._block
        if self._dtype != "F8_E4M3":
            return None
        if block is None or block == (1, columns):
            return FORMATS["fp8_channel" if block else "fp8_tensor"]
        shares_blocks = self.half is not None and (
            self.projection.is_interleaved or rows % block[0]
        )
        if block != _LAYER_BLOCK or shares_blocks:
            return None
        # A matrix of one block must agree with the layer's others, which pass for per tensor.
        return FORMATS["fp8_tensor" if rows <= block[0] and columns <= block[1] else "fp8"]

    @cached_property
    def _sizes(self) -> tuple[int, int]:
        rows, columns = self._matrix_shape(self.projection.codes)
        return (columns, rows) if self.projection.is_input_major else (rows, columns)

    @cached_property
    def _block(self) -> tuple[int, int] | None:
        """The rows and columns under one scale, or None if the matrix has just one."""
        (rows, columns), (dtype, shape) = self._sizes, self.projection.header(self._scale_part)
        has_stack = shape[: len(self._stack)] == self._stack
        grid = shape[len(self._stack) :] if has_stack else shape
        if math.prod(grid) == 1 or (grid == (2,) and self.half is not None):
            return None
        if len(grid) == 4:  # ModelOpt keeps an axis of 1 for a block's rows, and for its columns
            grid = grid[::2] if grid[1::2] == (1, 1) else ()
        elif len(grid) == 1:
            grid = (*grid, 1)
        elif self.projection.is_input_major and grid != (rows, 1):  # FBGEMM swaps only the codes
            grid = grid[::-1]
        for block in filter(None, ((1, columns), self.projection.scheme.block, *_BLOCKS)):
            if has_stack and grid == (cdiv(rows, block[0]), cdiv(columns, block[1])):
                return block
        raise CheckpointError(
            f"{self.projection.name(self._scale_part)} must hold a scale per tensor, row or block "
            f"of a {[*self._stack, rows, columns]} weight, got {dtype} {list(shape)}"
        )

    @override
    def _check_headers(self) -> Layout:
        dtype = self.projection.header(self._scale_part).dtype
        if dtype not in (*FLOAT_DTYPES, "F64", "U8", "F8_E8M0"):
            name = self.projection.name(self._scale_part)
            raise CheckpointError(f"{name} must hold floats or e8m0 exponents, got {dtype}")
        self._refuse_other_parts((self._scale_part,))
        return Layout(*self._sizes, self.projection.is_input_major)

    def _codes(self, rows: range, columns: range) -> torch.Tensor:
        part, bits = self.projection.codes, _NAN_BITS[self._dtype]
        codes = self._read(part, rows, columns)
        if int((codes.view(torch.uint8) & bits).amax()) == bits:
            raise CheckpointError(f"{self._label(part)} has NaN or infinite values")
        return codes

    def _scales(self) -> torch.Tensor:
        """The projection's grid of multipliers for this expert, or the matrix's one."""
        part, name = self._scale_part, self.projection.name(self._scale_part)
        is_own = self.expert is not None and self.projection.header(part).shape[:1] == self._stack
        if (stored := self.projection.pieces.get(part)) is None:
            stored = self.projection.files.read(name, *[self.expert or 0] * is_own)
        scales = (
            stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored
        ).float()
        if self._finite(part, scales).amin() < 0:
            raise CheckpointError(f"{self._label(part)} has negative values")
        if self._block is None:
            return scales.flatten()[(self.half or 0) % scales.numel()].view(1, 1)
        rows, columns = map(cdiv, self._sizes, self._block)
        if self.layout.is_input_major:
            return scales.reshape(columns, rows).T
        return scales.reshape(rows, columns)

    @override
    def read(self, rows: range, columns: range) -> FP8Tensor:
        scales = self._scales()
        if block := self._block:
            stored, across = self._stored_rows(rows), coarser(columns, block[1])
            down = stored if block[0] == 1 else coarser(stored, block[0])
            scales = scales[down.start : down.stop : down.step, across.start : across.stop]
        return FP8Tensor(self._codes(rows, columns), scales)

    @override
    def values(self, device: torch.device) -> torch.Tensor:
        rows, columns = self.spans
        scales = self._scales()
        if block := self._block:
            scales = scales[torch.tensor(self._stored_rows(rows)) // block[0]]
            scales = scales.to(device).repeat_interleave(block[1], 1)[:, : len(columns)]
        return self._codes(rows, columns).to(device).float().mul_(scales.to(device))

    @override
    def checks(self) -> list[Callable[[], object]]:
        return [self._scales, lambda: self._codes(*self.spans)]
