"""Converts between row-major NVFP4 and the order in which Hopper's threads consume it.

docs/hopper.md describes the layout; Hopper's and Triton's decoders read it.
"""

from functools import cache

import torch
from torch.nn.functional import pad
from typing_extensions import override

from moe_gemm.formats.geometry import (
    CHUNK_K,
    PANEL_ROWS,
    PANEL_UNITS,
    UNIT_BYTES,
    UNIT_CODE_BYTES,
    cdiv,
)
from moe_gemm.formats.nvfp4 import BLOCK, MAX_SCALE_BYTE
from moe_gemm.formats.nvfp4_packing import NVFP4Packing

# Where bits 0 to 3 of a code go within a 16-bit half, for each of a word's four pairs.
_CODE_BITS = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (14, 10, 11, 13))
# How far left each of a word's four scale bytes is rotated, by step and then row.
_SCALE_ROTATIONS = (4, 20, 28, 12)
_SCALE_EXPONENT_BIAS = 21

# Row-major axes: panel, unit, row half, row; then chunk, step, K half, lane of the quad.
_CODE_ORDER = (0, 4, 1, 3, 7, 5, 6, 2)
# The same row axes; then chunk, word, step within the word.
_SCALE_ORDER = (0, 4, 1, 3, 5, 6, 2)


@cache
def _tables(device: torch.device) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Code byte to word bits per pair; e4m3 byte to packed scale; and packed scale to e4m3."""
    byte = torch.arange(256, device="cpu")
    spread = torch.zeros(len(_CODE_BITS), 256, dtype=torch.int64, device="cpu")
    for pair, places in enumerate(_CODE_BITS):
        for bit in range(8):
            spread[pair] |= (byte >> bit & 1) << (places[bit % 4] + 16 * (bit // 4))
    e4m3 = byte[1 : MAX_SCALE_BYTE + 1]
    # float32's exponent and top three mantissa bits, which normalises e4m3's subnormals.
    bits = e4m3.to(torch.uint8).view(torch.float8_e4m3fn).float().view(torch.int32) >> 20
    packed = bits.long() + ((_SCALE_EXPONENT_BIAS - 127) << 3)
    encode, decode = torch.zeros_like(byte), torch.zeros_like(byte)
    encode[e4m3], decode[packed] = packed, e4m3
    return spread.int().to(device), encode.to(device), decode.to(device, torch.uint8)


def _split(matrix: torch.Tensor, panels: int, chunks: int, *chunk_axes: int) -> torch.Tensor:
    return matrix.view(panels, PANEL_UNITS, 2, 8, chunks, *chunk_axes)


def _restore(tensor: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    rows = tensor.shape[0] * PANEL_ROWS
    return tensor.permute([order.index(axis) for axis in range(len(order))]).reshape(rows, -1)


class NVFP4Fragments(NVFP4Packing):
    """A panel is chunks of units. Codes under a zero scale become zero."""

    @override
    def panel_shape(self, width: int) -> tuple[int, ...]:
        return cdiv(width, CHUNK_K), PANEL_UNITS, UNIT_BYTES

    @override
    def pack_panels(self, codes: torch.Tensor, scale_bytes: torch.Tensor) -> torch.Tensor:
        rows, blocks = scale_bytes.shape
        panels, chunks = rows // PANEL_ROWS, cdiv(blocks * BLOCK, CHUNK_K)
        spread, encode, _ = _tables(codes.device)
        padding = (0, chunks * CHUNK_K // BLOCK - blocks)
        # The packed form has no zero scale.
        codes = codes.reshape(rows, blocks, BLOCK // 2) * (scale_bytes != 0)[..., None]
        pairs = _split(pad(codes, (0, 0, *padding)), panels, chunks, 4, 2, 4).permute(_CODE_ORDER)
        code_words = spread[0][pairs[..., 0, 0].int()]
        for pair in range(1, 4):
            code_words |= spread[pair][pairs[..., pair // 2, pair % 2].int()]

        scales = _split(encode[pad(scale_bytes, padding).int()], panels, chunks, 2, 2)
        wide = scales.permute(_SCALE_ORDER).flatten(-2) << scales.new_tensor(_SCALE_ROTATIONS)
        scale_words = (wide | wide >> 32).sum(-1).int()
        words = [
            part.reshape(panels, chunks, PANEL_UNITS, -1) for part in (code_words, scale_words)
        ]
        return torch.cat(words, -1).view(torch.uint8)

    @override
    def unpack_panels(self, packed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        units = packed.shape[:3]
        words = packed.view(torch.int32)
        code_words = words[..., : UNIT_CODE_BYTES // 4].reshape(*units, 8, 4, 4)
        pairs = []
        for places in _CODE_BITS:
            nibbles = torch.zeros_like(code_words)
            for bit, place in enumerate(places):
                nibbles |= (code_words >> place & 0x10001) << bit
            pairs.append((nibbles | nibbles >> 12).to(torch.uint8))
        codes = _restore(torch.stack(pairs, -1).unflatten(-1, (2, 2)), _CODE_ORDER)

        scale_words = (
            words[..., UNIT_CODE_BYTES // 4 :].reshape(*units, 8, 2, 1).long() & 0xFFFFFFFF
        )
        doubled = scale_words | scale_words << 32
        # Shifts by numbers: a copy from the host could not be captured in a graph.
        scale_bytes = torch.cat([doubled >> bits for bits in _SCALE_ROTATIONS], -1) & 0xFF
        scales = _tables(packed.device)[2][scale_bytes]
        return codes, _restore(scales.unflatten(-1, (2, 2)), _SCALE_ORDER)


NVFP4_FRAGMENTS = NVFP4Fragments()
