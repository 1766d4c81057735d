"""While the sort runs, memory is idle. So FC1 guesses from the ids, and fetches weights into L2."""

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.scheduler import divide
from moe_gemm.backends.cutedsl.kernels.sort import local_expert, warp_running_sum
from moe_gemm.backends.cutedsl.kernels.specs import Fc1Args, GemmArgs

CTA_BYTES = 48 * 1024
"""Over all CTAs, about what memory delivers until the sort's tables can be read."""


@cute.jit
def prefetch_weights(args: GemmArgs, fc1: Fc1Args, panel_chunk_bytes: Constexpr[int]) -> None:
    """One warp of each CTA calls it. The CTAs share out the first routes' panels, front first."""
    lane = cute.arch.lane_idx()
    low_word = ptx.load_if(lane < fc1.routes, fc1.ids + Int64(lane * fc1.id_bytes), [Int32(-1)])
    expert, is_local = local_expert(fc1, low_word)
    local_so_far = warp_running_sum(Int32(is_local))
    local_routes = cutlass.max(cute.arch.warp_redux_sync(Int32(is_local), "add"), 1)
    turn, route = divide(cute.arch.block_idx()[0], local_routes)
    piece, panel = divide(turn, args.panels)
    panel_bytes = args.k_chunks * panel_chunk_bytes
    size = cutlass.min(panel_bytes - piece * CTA_BYTES, CTA_BYTES)
    if is_local & (local_so_far == route + 1) & (size > 0):
        start = args.weights + Int64(expert * args.panels + panel) * panel_bytes
        ptx.asm("cp.async.bulk.prefetch.L2.global [$0], $1;", [start + piece * CTA_BYTES, size])
