"""MXFP4, as GPT-OSS, DeepSeek-V4, ModelOpt and compressed-tensors write it."""

import torch
from typing_extensions import override

from moe_gemm.checkpoint.files import CheckpointError
from moe_gemm.checkpoint.projection import Projection
from moe_gemm.checkpoint.readers.base import Layout, coarser
from moe_gemm.checkpoint.readers.fp4 import FP4Reader
from moe_gemm.formats.base import WeightFormat
from moe_gemm.formats.mxfp4 import BLOCK, MAX_SCALE_BYTE, MXFP4, MXFP4Tensor

_SCALES = ("weight_scale", "scales", "scale", "weight_scale_inv", "scale_inv")
_EXPONENT_DTYPES = ("U8", "F8_E8M0")


class MXFP4Reader(FP4Reader):
    """GPT-OSS's `blocks` have an axis for the 16 bytes of each block. Other codes are flat."""

    block, largest_scale_byte = BLOCK, MAX_SCALE_BYTE
    scale_rule = f"neither NaN nor beyond float32's range (bytes 0 to {MAX_SCALE_BYTE})"

    @staticmethod
    @override
    def claims(projection: Projection) -> bool:
        dtype, scale = projection.header(projection.codes).dtype, projection.first(*_SCALES)
        if dtype not in ("U8", "I8") or projection.first("weight_scale_2", "weight_global_scale"):
            return False
        if scale is None:
            return dtype == "I8" or projection.codes == "blocks"
        return projection.header(scale).dtype in _EXPONENT_DTYPES

    @property
    @override
    def title(self) -> str:
        return "MXFP4"

    @property
    @override
    def format(self) -> WeightFormat:
        return MXFP4

    @property
    @override
    def _scale_part(self) -> str:
        lost = "scales" if self.projection.codes == "blocks" else "scale"
        return self.projection.first(*_SCALES) or lost

    @override
    def _check_headers(self) -> Layout:
        self._refuse_other_parts((self._scale_part,))
        if self.projection.codes != "blocks":
            return self._layout_of(*self._matrix_shape(self.projection.codes))
        rows, blocks, size = self._matrix_shape("blocks", ("rows", "blocks", str(BLOCK // 2)))
        layout = self._layout_of(rows, blocks * size)
        if size != BLOCK // 2 or layout.is_input_major:
            raise CheckpointError(f"{self.name} must have {BLOCK // 2} bytes for each scale")
        return layout

    @override
    def read(self, rows: range, columns: range) -> MXFP4Tensor:
        scales = self._block_scales(rows, columns).view(torch.uint8)
        if self.projection.codes != "blocks":
            return MXFP4Tensor(self._codes(rows, columns), scales)
        blocks = self._read("blocks", rows, coarser(columns, BLOCK))
        return MXFP4Tensor(blocks.flatten(1).view(torch.uint8), scales)
