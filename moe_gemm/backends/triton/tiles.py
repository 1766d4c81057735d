"""K per stage and the number of stages, from an architecture's shared memory."""

from functools import cache
from itertools import product

from moe_gemm.backends.cutedsl.kernels.specs import RESERVED_SHARED_BYTES
from moe_gemm.backends.triton.kernels.specs import MAX_SHARING_SUMS, Tile
from moe_gemm.backends.triton.kernels.toolchain import capability, mma_kind, shared_limit

NARROW_TOKENS = 32
"""Up to here a tile only streams weights, and gains from long and many stages."""
MIN_STAGES = 3
BARRIER_BYTES = 128
MAX_EPILOGUE_BYTES = 32 * 1024


def shared_bytes(tile: Tile, packed: bool, arch: str) -> int:
    """The most that Triton takes for a GEMM. The epilogue reuses the main loop's."""
    weights = tile.n_tile * tile.stage_k
    stage = 2 * tile.token_tile * tile.stage_k + (weights * 9 // 16 if packed else 2 * weights)
    mma = mma_kind(capability(arch))
    # mma.sync has one stage in registers; decoded weights reach tcgen05 through shared memory.
    loop = stage * (tile.stages - 1 if mma == "sync" else tile.stages)
    if packed and mma == "tcgen05":
        loop += 2 * weights
    return max(loop, min(4 * tile.n_tile * tile.token_tile, MAX_EPILOGUE_BYTES)) + BARRIER_BYTES


@cache
def plan_tile(n_tile: int, token_tile: int, packed: bool, arch: str) -> Tile:
    """Two CTAs on an SM hide each other's starts and epilogues, so half an SM is tried first."""
    whole = shared_limit(arch)
    budgets = [(whole - RESERVED_SHARED_BYTES) // 2] * (n_tile * token_tile <= MAX_SHARING_SUMS) + [
        whole
    ]
    lengths, most = ((128, 64), 5) if token_tile <= NARROW_TOKENS else ((64,), 4)
    for budget, stage_k, stages in product(budgets, lengths, range(most, MIN_STAGES - 1, -1)):
        tile = Tile(n_tile, token_tile, stage_k, stages)
        if shared_bytes(tile, packed, arch) <= budget:
            return tile
    raise ValueError(f"no tile of {n_tile} by {token_tile} fits the shared memory of {arch}")
