"""The order in which threads consume the weights that they decode to 16 bits.

docs/internals/hopper.md describes the layout; Hopper's and Triton's decoders read it.
"""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch.nn.functional import pad
from typing_extensions import override

from moe_gemm.formats.geometry import CHUNK_K, PANEL_ROWS, PANEL_UNITS, cdiv
from moe_gemm.formats.packings.base import M, Packing

# Where bits 0 to 3 of a code go within a 16-bit half, for each of a word's four pairs.
_CODE_BITS = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (14, 10, 11, 13))
# Row-major axes: panel, unit, row half, row; then chunk, step, K half, lane of the quad.
PAIR_ORDER = (0, 4, 1, 3, 7, 5, 6, 2)
# Row-major axes: panel, unit, row half, row; then chunk, group within the chunk.
GROUP_ORDER = (0, 4, 1, 3, 5, 2)


def split_rows(matrix: torch.Tensor, *chunk_axes: int) -> torch.Tensor:
    """Views whole panels as panel, unit, row half, row, chunk, and the axes of a chunk."""
    return matrix.view(len(matrix) // PANEL_ROWS, PANEL_UNITS, 2, 8, -1, *chunk_axes)


def restore_rows(tensor: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    """Undoes `split_rows(...).permute(order)`."""
    rows = tensor.shape[0] * PANEL_ROWS
    return tensor.permute([order.index(axis) for axis in range(len(order))]).reshape(rows, -1)


class UnitPacking(Packing[M]):
    """A panel is chunks of units, each a few sections of bytes. A matrix has one factor."""

    unit_bytes: int

    @override
    def shapes(self, count: int, rows: int, width: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        panel = cdiv(width, CHUNK_K), PANEL_UNITS, self.unit_bytes
        return (self.panels(count, rows), *panel), (count,)

    def split_chunks(self, parts: Sequence[torch.Tensor], *chunk_axes: int) -> torch.Tensor:
        """Pads the same part of each matrix to whole panels and chunks, for `split_rows`."""
        matrix = self.in_panels(parts)
        padded = pad(matrix, (0, -matrix.shape[1] % math.prod(chunk_axes)))
        return split_rows(padded.contiguous(), *chunk_axes)

    def join_sections(self, sections: Sequence[torch.Tensor], experts: int) -> torch.Tensor:
        """Joins tensors `[panel, chunk, unit, ...]` into the packed data."""
        as_bytes = [section.flatten(3).contiguous().view(torch.uint8) for section in sections]
        return torch.unflatten(torch.cat(as_bytes, -1), 0, (experts, -1))


def rotate_into_words(scale_bytes: torch.Tensor, rotations: tuple[int, ...]) -> torch.Tensor:
    """Joins the four bytes of the last axis, each rotated left by so many bits."""
    wide = sum(scale_bytes[..., index].long() << bits for index, bits in enumerate(rotations))
    assert isinstance(wide, torch.Tensor)
    return (wide | wide >> 32).int()


def rotate_out_of_words(words: torch.Tensor, rotations: tuple[int, ...]) -> torch.Tensor:
    """The inverse of `rotate_into_words`, as int64."""
    wide = words.long() & 0xFFFFFFFF
    doubled = wide | wide << 32
    # Shifts by numbers: a copy from the host could not be captured in a graph.
    return torch.stack([doubled >> bits for bits in rotations], -1) & 0xFF


@cache
def _spread_bits(device: torch.device) -> torch.Tensor:
    """For each of a word's pairs, this table maps a byte of two codes to their bits in the word."""
    byte = torch.arange(256, device="cpu")
    spread = torch.zeros(len(_CODE_BITS), 256, dtype=torch.int64, device="cpu")
    for pair, places in enumerate(_CODE_BITS):
        for bit in range(8):
            spread[pair] |= (byte >> bit & 1) << (places[bit % 4] + 16 * (bit // 4))
    return spread.int().to(device)


def pack_codes(codes: torch.Tensor) -> torch.Tensor:
    """Packs the bytes of whole panels and chunks into int32 `[panels, chunks, units, words]`."""
    spread = _spread_bits(codes.device)
    pairs = split_rows(codes.contiguous(), CHUNK_K // 16, 2, 4).permute(PAIR_ORDER)
    words = spread[0][pairs[..., 0, 0].int()]
    for pair in range(1, 4):
        words |= spread[pair][pairs[..., pair // 2, pair % 2].int()]
    return words.flatten(3)


def unpack_codes(words: torch.Tensor) -> torch.Tensor:
    """The inverse of `pack_codes`."""
    words = words.unflatten(-1, (8, 4, 4))
    pairs = []
    for places in _CODE_BITS:
        nibbles = torch.zeros_like(words)
        for bit, place in enumerate(places):
            nibbles |= (words >> place & 0x10001) << bit
        pairs.append((nibbles | nibbles >> 12).to(torch.uint8))
    return restore_rows(torch.stack(pairs, -1).unflatten(-1, (2, 2)), PAIR_ORDER)
