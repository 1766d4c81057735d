"""Where one call's scratch lies. It depends on no tactic, so its size is known before tuning."""

from typing import NamedTuple

from moe_gemm.kernels import specs
from moe_gemm.problem import Problem

ALIGNMENT = 128


class Workspace(NamedTuple):
    """Byte offsets from the first aligned address, where the counters are."""

    tiles: int
    tile_progress: int
    row_tokens: int
    row_routes: int
    route_rows: int
    hidden: int
    rows: int
    size: int
    """Includes the room to align any buffer."""


def max_tiles(problem: Problem, tokens: int, token_tile: int) -> int:
    """The most token tiles that any routing can need."""
    routes = tokens * problem.top_k
    return (routes + min(routes, problem.local_experts) * (token_tile - 1)) // token_tile


def plan_workspace(problem: Problem, tokens: int) -> Workspace:
    """Room for the worst routing, in which every route is local."""
    tiles = max_tiles(problem, tokens, specs.ROW_GROUP)
    rows = tiles * specs.ROW_GROUP
    hidden_chunks = -(-problem.intermediate // specs.CHUNK_K)
    sizes = (
        specs.COUNTER_BYTES,
        tiles * specs.TILE_ENTRY_BYTES,
        tiles * 4,
        rows * 4,
        rows * 4,
        tokens * problem.top_k * 4,
        rows * hidden_chunks * specs.CHUNK_ROW_BYTES,
        rows * problem.hidden * 2 if problem.ordered else 0,
    )
    ends, end = [], 0
    for size in sizes:
        end += -(-size // ALIGNMENT) * ALIGNMENT
        ends.append(end)
    ends[-1] += ALIGNMENT
    return Workspace(*ends)
