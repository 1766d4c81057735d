"""K per stage and the number of stages, from an architecture's shared memory."""

from functools import cache
from itertools import product

from moe_gemm.backends.cutedsl.kernels.specs import RESERVED_SHARED_BYTES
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
    stage = 2 * loop.token_tile * loop.stage_k + int(weights * loop.decoder.bits / 8)
    # mma.sync has one stage in registers; decoded weights reach tcgen05 through shared memory.
    stages = stage * (loop.stages - 1 if loop.mma == "sync" else loop.stages)
    if loop.mma == "tcgen05" and not loop.decoder.is_plain:
        stages += 2 * weights
    return max(stages, min(4 * loop.n_tile * loop.token_tile, MAX_EPILOGUE_BYTES)) + BARRIER_BYTES


@cache
def plan_loop(decoder: TritonDecoder, n_tile: int, token_tile: int, arch: str) -> TritonLoop:
    """Two CTAs on an SM hide each other's starts and epilogues, so half an SM is tried first."""
    whole, can_share = shared_limit(arch), n_tile * token_tile <= MAX_SHARING_SUMS
    budgets = ((whole - RESERVED_SHARED_BYTES) // 2, whole) if can_share else (whole,)
    lengths, most = ((128, 64), 5) if token_tile <= NARROW_TOKENS else ((64,), 4)
    for budget, stage_k, stages in product(budgets, lengths, range(most, MIN_STAGES - 1, -1)):
        loop = TritonLoop(decoder, mma_kind(capability(arch)), n_tile, token_tile, stage_k, stages)
        if shared_bytes(loop) <= budget:
            return loop
    raise ValueError(f"no tile of {n_tile} by {token_tile} fits the shared memory of {arch}")
