"""Which tile a sorted row belongs to: the schedulers' arithmetic, for reading scratch back."""

from typing import NamedTuple, Protocol

import torch

from moe_gemm.backends.cutedsl.kernels.specs import CuteGemm
from moe_gemm.formats.geometry import ROW_GROUP, cdiv
from moe_gemm.jit.spec import KernelSpec
from moe_gemm.ops.moe import Problem


class RowPlaces(NamedTuple):
    """For each row: its place in the part of a tile that one CTA took, and that part's facts."""

    row: torch.Tensor
    part: torch.Tensor
    first_row: torch.Tensor
    padded_rows: torch.Tensor
    kernel: CuteGemm


def _padded(rows: int) -> int:
    return cdiv(rows, ROW_GROUP) * ROW_GROUP


def _part_sizes(rows: int, kernel: CuteGemm) -> list[int]:
    """The padded rows of each of an expert's parts."""
    tiles = cdiv(rows, kernel.token_tile)
    groups, larger_tiles = divmod(_padded(rows) // ROW_GROUP, max(tiles, 1))
    sizes = []
    for index in range(tiles):
        padded = (groups + (index < larger_tiles)) * ROW_GROUP
        first = _padded(padded // kernel.tile_ctas)
        sizes += [first, padded - first][: kernel.tile_ctas]
    return sizes


def place_rows(rows: torch.Tensor, expert_rows: list[int], kernel: CuteGemm) -> RowPlaces:
    """Places rows, given the sort's row numbers and each local expert's count."""
    sizes = rows.new_tensor([size for count in expert_rows for size in _part_sizes(count, kernel)])
    ends = sizes.cumsum(0)
    part = torch.searchsorted(ends, rows, right=True)
    first_row = (ends - sizes)[part]
    return RowPlaces(rows - first_row, part, first_row, sizes[part], kernel)


class HiddenPass(KernelSpec, Protocol):
    """A kernel that works on FC1's output before FC2 does. It takes FC1's `GemmArgs`."""

    @property
    def blocks(self) -> int:
        """How many CTAs share a token tile. Each announces its part as FC1 does a block."""


class HiddenLayout(Protocol):
    """How FC1's output lies in the scratch."""

    def pass_after(self, fc1: CuteGemm) -> HiddenPass | None:
        """The kernel that must run between this FC1 and its FC2, if any."""
        return None

    def size(self, problem: Problem, tokens: int) -> int:
        """The size in bytes, for the worst routing and tiling."""

    def read(self, buffer: torch.Tensor, places: RowPlaces, width: int) -> torch.Tensor:
        """Rows of a given width, from the bytes that FC1 wrote, with no global scale."""
