"""Converts between row-major NVFP4 and the images that Blackwell's stages hold.

docs/blackwell.md describes them; `sm100.kernels.images` has the same offsets for the device.
"""

import torch
from torch.nn.functional import pad
from typing_extensions import override

from moe_gemm.formats.geometry import (
    CHUNK_K,
    CHUNK_ROW_BYTES,
    IMAGE_SCALE_BYTES,
    MMA_ROWS,
    PANEL_IMAGE_BYTES,
    PANEL_ROWS,
    ROW_GROUP,
    STAGE_STEPS,
    STRIP,
    cdiv,
)
from moe_gemm.formats.nvfp4 import BLOCK
from moe_gemm.formats.nvfp4_packing import NVFP4Packing

STAGE_K = STAGE_STEPS * CHUNK_K


def image_offsets(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row of an image, where its code bytes and its scales lie."""
    row = torch.arange(MMA_ROWS, device=device)[:, None]
    byte, block = (torch.arange(n, device=device) for n in (CHUNK_ROW_BYTES, STAGE_K // BLOCK))
    codes = IMAGE_SCALE_BYTES + row * CHUNK_ROW_BYTES + (byte ^ row % ROW_GROUP << 4)
    return codes, block // 4 * 512 + row % 32 * 16 + row // 32 * 4 + block % 4


class NVFP4Images(NVFP4Packing):
    """A panel is one image for each stage."""

    gate_run = STRIP // 2

    @override
    def panel_shape(self, width: int) -> tuple[int, ...]:
        return cdiv(width, STAGE_K), PANEL_IMAGE_BYTES

    @override
    def pack_panels(self, codes: torch.Tensor, scale_bytes: torch.Tensor) -> torch.Tensor:
        panels, stages, _ = shape = len(codes) // PANEL_ROWS, *self.panel_shape(2 * codes.shape[1])
        packed = codes.new_empty(shape)
        for matrix, offsets in zip((codes, scale_bytes), image_offsets(codes.device), strict=True):
            width = matrix.shape[1]
            padded = pad(matrix, (0, stages * offsets.shape[1] - width))
            packed[..., offsets] = padded.reshape(panels, PANEL_ROWS, stages, -1).transpose(1, 2)
        return packed

    @override
    def unpack_panels(self, packed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        codes, scale_bytes = (
            packed[..., offsets].transpose(1, 2).reshape(len(packed) * PANEL_ROWS, -1)
            for offsets in image_offsets(packed.device)
        )
        return codes, scale_bytes


NVFP4_IMAGES = NVFP4Images()
