"""K per stage and the number of stages, from an architecture's shared memory."""

from functools import cache, partial
from itertools import product

from moe_gemm.backends.cutedsl.kernels.arch import RESERVED_SHARED_BYTES
from moe_gemm.backends.triton.kernels.decoders import TritonDecoder
from moe_gemm.backends.triton.kernels.specs import MAX_SHARING_SUMS, TritonLoop
from moe_gemm.backends.triton.kernels.toolchain import capability, mma_kind, shared_limit

NARROW_TOKENS = 32
"""Up to here a tile only streams weights, and gains from long and many stages."""
MIN_STAGES = 3
BARRIER_BYTES = 128
MAX_EPILOGUE_BYTES = 32 * 1024


def shared_bytes(loop: TritonLoop) -> int:
    """The most that Triton takes for a GEMM. The epilogue reuses the main loop's."""
    weights = loop.n_tile * loop.stage_k
    stage = loop.x_bytes * loop.token_tile * loop.stage_k + int(weights * loop.decoder.bits / 8)
    if loop.decoder.promotes:
        stage += 4 * (loop.n_tile + loop.token_tile)
    # mma.sync has one stage in registers; decoded weights reach tcgen05 through shared memory.
    stages = stage * (loop.stages - 1 if loop.mma == "sync" else loop.stages)
    if loop.mma == "tcgen05" and not loop.decoder.is_plain:
        stages += 2 * weights
    return max(stages, min(4 * loop.n_tile * loop.token_tile, MAX_EPILOGUE_BYTES)) + BARRIER_BYTES


@cache
def plan_loop(decoder: TritonDecoder, n_tile: int, token_tile: int, arch: str) -> TritonLoop:
    """Two CTAs on an SM hide each other's starts and epilogues, so half an SM is tried first."""
    whole = shared_limit(arch)
    tile = partial(TritonLoop, decoder, mma_kind(capability(arch)), n_tile, token_tile)
    can_share = tile(64, MIN_STAGES).sums <= MAX_SHARING_SUMS // (1 + decoder.promotes)
    budgets = ((whole - RESERVED_SHARED_BYTES) // 2, whole) if can_share else (whole,)
    is_narrow = token_tile <= NARROW_TOKENS
    # A longer stage is promoted less often.
    lengths = (128, 64) if is_narrow or decoder.promotes else (64,)
    depths = range(5 if is_narrow else 4, MIN_STAGES - 1, -1)
    for budget, stage_k, stages in product(budgets, lengths, depths):
        loop = tile(stage_k, stages)
        if shared_bytes(loop) <= budget:
            return loop
    raise ValueError(f"no tile of {n_tile} by {token_tile} fits the shared memory of {arch}")
