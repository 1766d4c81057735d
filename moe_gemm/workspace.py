"""Where one call's scratch lies. It depends on no tactic, so its size is known before tuning."""

from typing import NamedTuple

from moe_gemm.blackwell.tactics import LAYOUTS
from moe_gemm.kernels import specs
from moe_gemm.kernels.sm100.spec import IMAGE_SCALE_BYTES, MMA_ROWS, STAGE_STEPS
from moe_gemm.problem import Problem

ALIGNMENT = 128


class Workspace(NamedTuple):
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
    chunks = -(-problem.intermediate // specs.CHUNK_K)
    if not native_fp4:
        return chunks * rows * specs.CHUNK_ROW_BYTES
    token_tiles = [layout.token_tile for layout in LAYOUTS]
    parts = max(max_tiles(problem, tokens, tile) * -(-tile // MMA_ROWS) for tile in token_tiles)
    return -(-chunks // STAGE_STEPS) * (parts * IMAGE_SCALE_BYTES + rows * specs.CHUNK_ROW_BYTES)


def plan_workspace(
    problem: Problem, tokens: int, native_fp4: bool = False, *, ordered: bool = False
) -> Workspace:
    """Room for the worst routing, in which every route is local.

    `ordered` makes room for ordered sums although the problem does not ask for them.
    """
    tiles = max_tiles(problem, tokens, specs.ROW_GROUP)
    rows = tiles * specs.ROW_GROUP
    quantized = tokens * -(-problem.hidden // specs.CHUNK_K) * specs.CHUNK_K * problem.w4a4
    sizes = (
        specs.COUNTER_BYTES,
        tiles * specs.TILE_ENTRY_BYTES,
        tiles * 4,
        rows * 4,
        rows * 4,
        tokens * problem.top_k * 4,
        quantized // 2,
        quantized // specs.SCALE_BLOCK,
        0 if native_fp4 else quantized * 2,
        _hidden_bytes(problem, tokens, rows, native_fp4),
        rows * problem.hidden * 2 if ordered or problem.ordered else 0,
    )
    ends, end = [], 0
    for size in sizes:
        end += aligned(size)
        ends.append(end)
    ends[-1] += ALIGNMENT
    return Workspace(*ends)
