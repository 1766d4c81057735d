"""INT4 in the order of `fragments`. A unit holds its codes, its scales and its zero points.

A byte of codes or of zero points holds the same place of two rows that are 8 apart. Scales keep
their dtype. Where a group spans several chunks, each has a copy of its scale and zero point.
"""

from collections.abc import Sequence

import torch
from typing_extensions import override

from moe_gemm.formats import nibbles
from moe_gemm.formats.base import Matrix
from moe_gemm.formats.geometry import (
    CHUNK_K,
    INT4_LAYOUTS,
    UNIT_CODE_BYTES,
    INT4Layout,
    cdiv,
)
from moe_gemm.formats.int4 import INT4Tensor
from moe_gemm.formats.packings import fragments
from moe_gemm.formats.packings.base import Packed
from moe_gemm.formats.packings.fragments import GROUP_ORDER, PAIR_ORDER, UnitPacking


def _swap_nibbles(first: torch.Tensor, second: torch.Tensor) -> list[torch.Tensor]:
    """Returns bytes with the low nibbles of both, and bytes with the high ones."""
    return [first & 15 | second << 4, first >> 4 | second & 0xF0]


class INT4Fragments(UnitPacking[INT4Tensor]):
    """Every matrix's factor is one."""

    def __init__(self, layout: INT4Layout) -> None:
        self.layout, self.unit_bytes = layout, layout.unit_bytes

    def _repeats(self, width: int) -> int:
        """The number of copies of each group's scale."""
        return cdiv(self.layout.group_size or width, CHUNK_K)

    def _by_chunk(self, parts: Sequence[torch.Tensor], width: int) -> torch.Tensor:
        """Arranges each group's value as `[panel, chunk, unit, row, group, row half]`."""
        copies = [part.repeat_interleave(self._repeats(width), -1) for part in parts]
        return self.split_chunks(copies, self.layout.chunk_groups).permute(GROUP_ORDER)

    @override
    def pack(self, matrices: Sequence[INT4Tensor]) -> Packed:
        width = matrices[0].shape[-1]
        pairs = self.split_chunks([m.codes for m in matrices], 4, 2, 4).permute(PAIR_ORDER)
        sections = [
            torch.stack(_swap_nibbles(*pairs.unbind(-1)), -2),
            self._by_chunk([matrix.scales for matrix in matrices], width),
        ]
        if zero_points := [m.zero_points for m in matrices if m.zero_points is not None]:
            by_row = nibbles.join(self._by_chunk(zero_points, width))[..., 0]
            sections.append(by_row.expand(*by_row.shape[:-1], 2))
        factors = pairs.new_ones((matrices[0].shape[0], len(matrices)), dtype=torch.float32)
        return Packed(self.join_sections(sections, len(factors)), factors)

    @override
    def unpack(self, packed: Packed, count: int, rows: int, width: int) -> list[Matrix]:
        layout, units = self.layout, packed.data.flatten(0, 1)
        words = units[..., :UNIT_CODE_BYTES].unflatten(-1, (8, 4, 4, 2, 2))
        pairs = torch.stack(_swap_nibbles(*words.unbind(-2)), -1)
        parts = [fragments.restore_rows(pairs, PAIR_ORDER)[:, : width // 2]]
        scale_bytes = units[..., UNIT_CODE_BYTES : layout.zero_points_at]
        groups = [scale_bytes.view(getattr(torch, layout.scale_dtype)).unflatten(-1, (8, -1, 2))]
        if layout.has_zero_points:
            by_row = units[..., layout.zero_points_at :].unflatten(-1, (8, 2, 1))
            groups.append(nibbles.split(by_row[..., : layout.chunk_groups, :]))
        for part in groups:
            distinct = fragments.restore_rows(part, GROUP_ORDER)[:, :: self._repeats(width)]
            parts.append(distinct[:, : width // (layout.group_size or width)])
        by_matrix = (self.by_matrix(part, len(packed.data), count, rows) for part in parts)
        return [INT4Tensor(*own) for own in zip(*by_matrix, strict=True)]


INT4_FRAGMENTS = {layout.name: INT4Fragments(layout) for layout in INT4_LAYOUTS}
