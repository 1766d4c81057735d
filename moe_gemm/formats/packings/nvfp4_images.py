"""Converts between row-major NVFP4 and the images that Blackwell's stages hold.

docs/internals/blackwell.md describes them. `sm100.kernels.images` has the device's offsets.
"""

import torch
from torch.nn.functional import pad
from typing_extensions import override

from moe_gemm.formats.geometry import (
    CHUNK_K,
    CHUNK_ROW_BYTES,
    MMA_ROWS,
    PANEL_ROWS,
    PANEL_STEP_BYTES,
    ROW_GROUP,
    STAGE_STEPS,
    STEP_CODE_BYTES,
    STEP_SCALE_BYTES,
    STRIP,
    cdiv,
)
from moe_gemm.formats.nvfp4 import BLOCK
from moe_gemm.formats.packings.nvfp4_packing import NVFP4Packing

STAGE_K = STAGE_STEPS * CHUNK_K


def image_offsets(
    device: torch.device, steps: int = STAGE_STEPS
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row of an image of so many steps, where its code bytes and its scales lie."""
    row = torch.arange(MMA_ROWS, device=device)[:, None]
    byte, block = (
        torch.arange(steps * count, device=device) for count in (STEP_CODE_BYTES, CHUNK_K // BLOCK)
    )
    if steps == STAGE_STEPS:
        codes = row * CHUNK_ROW_BYTES + (byte ^ row % ROW_GROUP << 4)
    else:
        # The 128-byte swizzle needs whole rows of 128 bytes, so each step has the 32-byte one.
        rows_before = (row // ROW_GROUP * steps + byte // STEP_CODE_BYTES) * ROW_GROUP
        in_row = byte % STEP_CODE_BYTES ^ row // 4 % 2 << 4
        codes = (rows_before + row % ROW_GROUP) * STEP_CODE_BYTES + in_row
    scales = block // 4 * STEP_SCALE_BYTES + row % 32 * 16 + row // 32 * 4 + block % 4
    return steps * STEP_SCALE_BYTES + codes, scales


def _panel_offsets(device: torch.device, steps: int) -> list[torch.Tensor]:
    """The same for a panel: its whole images, and then the short one."""
    whole, short = divmod(steps, STAGE_STEPS)
    starts = torch.arange(whole + 1, device=device) * STAGE_STEPS * PANEL_STEP_BYTES
    parts = zip(image_offsets(device), image_offsets(device, short), strict=True)
    return [
        torch.cat([(starts[:-1, None] + first[:, None]).flatten(1), starts[-1] + last], 1)
        for first, last in parts
    ]


class NVFP4Images(NVFP4Packing):
    """A panel is one image for each stage. The last has only the steps that K needs."""

    gate_run = STRIP // 2

    @override
    def panel_shape(self, width: int) -> tuple[int, ...]:
        return (cdiv(width, CHUNK_K) * PANEL_STEP_BYTES,)

    @override
    def pack_panels(self, codes: torch.Tensor, scale_bytes: torch.Tensor) -> torch.Tensor:
        packed = codes.new_empty(len(codes) // PANEL_ROWS, *self.panel_shape(2 * codes.shape[1]))
        places = _panel_offsets(codes.device, packed.shape[1] // PANEL_STEP_BYTES)
        for matrix, offsets in zip((codes, scale_bytes), places, strict=True):
            padded = pad(matrix, (0, offsets.shape[1] - matrix.shape[1]))
            packed[:, offsets] = padded.unflatten(0, (-1, PANEL_ROWS))
        return packed

    @override
    def unpack_panels(self, packed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        places = _panel_offsets(packed.device, packed.shape[1] // PANEL_STEP_BYTES)
        codes, scale_bytes = (packed[:, offsets].flatten(0, 1) for offsets in places)
        return codes, scale_bytes


NVFP4_IMAGES = NVFP4Images()
