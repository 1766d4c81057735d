"""NVFP4 as the registers of the warp-wide block-scaled MMA. docs/internals/sm120.md has more."""

import torch
from torch.nn.functional import pad
from typing_extensions import override

from moe_gemm.formats.geometry import CHUNK_K, PANEL_UNITS, UNIT_BYTES, UNIT_CODE_BYTES, cdiv
from moe_gemm.formats.nvfp4 import BLOCK
from moe_gemm.formats.packings.fragments import restore_rows, split_rows
from moe_gemm.formats.packings.nvfp4_packing import NVFP4Packing

# Row-major axes: panel, unit, row half, row; then chunk, K half, lane of the quad, byte.
_CODE_ORDER = (0, 4, 1, 3, 6, 5, 2, 7)
# Row-major axes: panel, unit, row half, row; then chunk, block.
_SCALE_ORDER = (0, 4, 1, 3, 2, 5)
_CHUNK_BLOCKS = CHUNK_K // BLOCK


class NVFP4Operands(NVFP4Packing):
    """A panel is chunks of units. A unit has each lane's four words of codes, and then scales."""

    @override
    def panel_shape(self, width: int) -> tuple[int, ...]:
        return cdiv(width, CHUNK_K), PANEL_UNITS, UNIT_BYTES

    @override
    def pack_panels(self, codes: torch.Tensor, scale_bytes: torch.Tensor) -> torch.Tensor:
        blocks = -scale_bytes.shape[1] % _CHUNK_BLOCKS
        codes = split_rows(pad(codes, (0, blocks * BLOCK // 2)).contiguous(), 2, 4, 4)
        scales = split_rows(pad(scale_bytes, (0, blocks)).contiguous(), _CHUNK_BLOCKS)
        sections = codes.permute(_CODE_ORDER), scales.permute(_SCALE_ORDER)
        return torch.cat([section.flatten(3) for section in sections], -1)

    @override
    def unpack_panels(self, packed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        codes = packed[..., :UNIT_CODE_BYTES].unflatten(-1, (8, 4, 2, 2, 4))
        scales = packed[..., UNIT_CODE_BYTES:].unflatten(-1, (8, 2, _CHUNK_BLOCKS))
        return restore_rows(codes, _CODE_ORDER), restore_rows(scales, _SCALE_ORDER)


NVFP4_OPERANDS = NVFP4Operands()
