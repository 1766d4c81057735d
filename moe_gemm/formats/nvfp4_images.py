"""Converts between row-major NVFP4 and the images that Blackwell's stages hold.

docs/blackwell.md describes them; `kernels.sm100.images` has the same offsets for the device.
"""

import torch
from torch.nn.functional import pad

from moe_gemm.backends.cutedsl.placement import RowPlaces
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
)
from moe_gemm.formats.nvfp4 import BLOCK, NVFP4Tensor
from moe_gemm.formats.storage import Packing

STAGE_K = STAGE_STEPS * CHUNK_K


def packed_shape(rows: int, width: int) -> tuple[int, ...]:
    """Of one `[rows, width]` matrix: panels, stages and bytes."""
    return -(-rows // PANEL_ROWS), -(-width // STAGE_K), PANEL_IMAGE_BYTES


def _offsets(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row of an image, where its code bytes and its scales lie."""
    row = torch.arange(MMA_ROWS, device=device)[:, None]
    byte, block = (torch.arange(n, device=device) for n in (CHUNK_ROW_BYTES, STAGE_K // BLOCK))
    codes = IMAGE_SCALE_BYTES + row * CHUNK_ROW_BYTES + (byte ^ row % ROW_GROUP << 4)
    return codes, block // 4 * 512 + row % 32 * 16 + row // 32 * 4 + block % 4


def pack(codes: torch.Tensor, scale_bytes: torch.Tensor) -> torch.Tensor:
    """Packs one matrix, padded with zeros."""
    panels, stages, _ = shape = packed_shape(len(codes), 2 * codes.shape[1])
    packed = codes.new_empty(shape)
    for matrix, offsets in zip((codes, scale_bytes), _offsets(codes.device), strict=True):
        rows, width = matrix.shape
        padded = pad(matrix, (0, stages * offsets.shape[1] - width, 0, panels * PANEL_ROWS - rows))
        packed[..., offsets] = padded.reshape(panels, PANEL_ROWS, stages, -1).transpose(1, 2)
    return packed


def unpack(packed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The row-major codes and scale bytes of one matrix, padding included."""
    codes, scale_bytes = (
        packed[..., offsets].transpose(1, 2).reshape(len(packed) * PANEL_ROWS, -1)
        for offsets in _offsets(packed.device)
    )
    return codes, scale_bytes


def read_hidden(buffer: torch.Tensor, places: RowPlaces, width: int) -> torch.Tensor:
    """See `Packing`."""
    stages = -(-width // STAGE_K)
    before = places.part * IMAGE_SCALE_BYTES + places.first_row * CHUNK_ROW_BYTES
    size = IMAGE_SCALE_BYTES + places.padded_rows * CHUNK_ROW_BYTES
    images = before[:, None] * stages + size[:, None] * torch.arange(stages, device=buffer.device)
    codes, scale_bytes = (
        buffer[(images[..., None] + offsets[places.row, None]).flatten(1)]
        for offsets in _offsets(buffer.device)
    )
    scales = scale_bytes[:, : width // BLOCK].view(torch.float8_e4m3fn)
    one = torch.ones((), dtype=torch.float32, device=buffer.device)
    return NVFP4Tensor(codes[:, : width // 2], scales, one).dequantize()


PACKING = Packing(
    native_fp4=True,
    gate_run=STRIP // 2,
    shape=packed_shape,
    pack=pack,
    unpack=unpack,
    read_hidden=read_hidden,
)
