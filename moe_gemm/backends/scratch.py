"""Where one call's scratch lies. It depends on no tactic, so its size is known before tuning."""

from typing import NamedTuple

from moe_gemm.backends.cutedsl.kernels import specs
from moe_gemm.backends.sm100.tactics import TILINGS
from moe_gemm.formats.geometry import (
    CHUNK_K,
    CHUNK_ROW_BYTES,
    IMAGE_SCALE_BYTES,
    MMA_ROWS,
    ROW_GROUP,
    SCALE_BLOCK,
    STAGE_STEPS,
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
    return -(-value // ALIGNMENT) * ALIGNMENT


def max_tiles(problem: Problem, tokens: int, token_tile: int) -> int:
    """The most token tiles that any routing can need."""
    routes = tokens * problem.top_k
    return (routes + min(routes, problem.local_experts) * (token_tile - 1)) // token_tile


def _hidden_bytes(problem: Problem, tokens: int, rows: int, native_fp4: bool) -> int:
    chunks = -(-problem.intermediate // CHUNK_K)
    if not native_fp4:
        return chunks * rows * CHUNK_ROW_BYTES
    token_tiles = [layout.token_tile for layout in TILINGS]
    parts = max(max_tiles(problem, tokens, tile) * -(-tile // MMA_ROWS) for tile in token_tiles)
    return -(-chunks // STAGE_STEPS) * (parts * IMAGE_SCALE_BYTES + rows * CHUNK_ROW_BYTES)


def plan_scratch(
    problem: Problem, tokens: int, native_fp4: bool = False, *, ordered: bool = False
) -> ScratchMap:
    """Room for the worst routing, in which every route is local.

    `ordered` makes room for ordered sums although the problem does not ask for them.
    """
    tiles = max_tiles(problem, tokens, ROW_GROUP)
    rows = tiles * ROW_GROUP
    quantized = tokens * -(-problem.hidden // CHUNK_K) * CHUNK_K * problem.w4a4
    sizes = (
        specs.COUNTER_BYTES,
        tiles * specs.TILE_ENTRY_BYTES,
        tiles * 4,
        rows * 4,
        rows * 4,
        tokens * problem.top_k * 4,
        quantized // 2,
        quantized // SCALE_BLOCK,
        0 if native_fp4 else quantized * 2,
        _hidden_bytes(problem, tokens, rows, native_fp4),
        rows * problem.hidden * 2 if ordered or problem.ordered else 0,
    )
    ends, end = [], 0
    for size in sizes:
        end += aligned(size)
        ends.append(end)
    ends[-1] += ALIGNMENT
    return ScratchMap(*ends)
