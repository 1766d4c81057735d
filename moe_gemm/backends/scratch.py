"""Where one call's scratch lies. It depends on no tactic, so its size is known before tuning."""

from itertools import accumulate
from typing import NamedTuple

from moe_gemm.formats.geometry import (
    CHUNK_K,
    CHUNK_ROW_BYTES,
    COUNTER_BYTES,
    ROW_GROUP,
    TILE_ENTRY_BYTES,
    cdiv,
)
from moe_gemm.ops.moe import Problem

ALIGNMENT = 128


class ScratchMap(NamedTuple):
    """Byte offsets from the first aligned address, where the counters are."""

    tiles: int
    tile_progress: int
    row_tokens: int
    row_routes: int
    route_rows: int
    x_codes: int
    x_scales: int
    x_values: int
    hidden: int
    rows: int
    size: int
    """Includes the room to align any buffer."""


def aligned(value: int) -> int:
    """Rounds an address or a size up."""
    return (value + ALIGNMENT - 1) & -ALIGNMENT


def max_tiles(problem: Problem, tokens: int, token_tile: int) -> int:
    """The most token tiles that any routing can need."""
    routes = tokens * problem.top_k
    return (routes + min(routes, problem.local_experts) * (token_tile - 1)) // token_tile


def max_rows(problem: Problem, tokens: int) -> int:
    """The most sorted rows that any routing can need, with each expert's padding."""
    return max_tiles(problem, tokens, ROW_GROUP) * ROW_GROUP


def bfloat16_hidden_bytes(problem: Problem, tokens: int) -> int:
    """The size of FC1's output in 16 bits, in whole chunks."""
    return cdiv(problem.intermediate, CHUNK_K) * max_rows(problem, tokens) * CHUNK_ROW_BYTES


def plan_scratch(
    problem: Problem,
    tokens: int,
    hidden_bytes: int,
    x_bytes: tuple[int, int, int] = (0, 0, 0),
    *,
    ordered: bool = False,
    partials_bytes: int = 0,
) -> ScratchMap:
    """Makes room for the worst routing, in which every route is local.

    Args:
        problem: The layer's.
        tokens: The rows of x.
        hidden_bytes: The size of FC1's output.
        x_bytes: Those of a quantised x's codes, of its scales, and of its decoded values.
        ordered: Make room for ordered sums although the problem does not ask for them.
        partials_bytes: Room after the counters, for the partial sums of split-K.
    """
    rows = max_rows(problem, tokens)
    sizes = (
        COUNTER_BYTES + partials_bytes,
        rows // ROW_GROUP * TILE_ENTRY_BYTES,
        rows // ROW_GROUP * 4,
        rows * 4,
        rows * 4,
        tokens * problem.top_k * 4,
        *x_bytes,
        hidden_bytes,
        rows * problem.hidden * 2 if ordered or problem.ordered else 0,
    )
    *starts, end = accumulate(map(aligned, sizes))
    return ScratchMap._make([*starts, end + ALIGNMENT])
