"""In place of the sort, every CTA of a direct kernel lists the active experts for itself."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, const_expr, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.direct.spec import (
    MAX_ROUTES,
    MAX_TOKENS,
    DirectArgs,
    DirectSpec,
)
from moe_gemm.backends.cutedsl.kernels.scheduler import divide
from moe_gemm.backends.cutedsl.kernels.sort import local_expert, warp_running_sum
from moe_gemm.backends.cutedsl.kernels.specs import WARP


@dataclass(frozen=True)
class ActiveExperts:
    """The list's addresses in shared memory. Active experts take its slots in rising order.

    Attributes:
        present: A bit for each local expert.
        entries: For each slot, the expert, and below it a bit for each token that goes there.
        alphas: For each expert slot, its global scales.
        weights: In FC2, for each expert slot, each token's routing weight or zero.
        routes: In FC2, for each route, its local expert and its routing weight.
        table: What follows the list, which is the decoder's table if it has one.
    """

    present: Int32
    entries: Int32
    alphas: Int32
    weights: Int32
    routes: Int32
    table: Int32


def carve(spec: DirectSpec, present: Int32) -> ActiveExperts:
    """Lays out `spec.list_bytes`."""
    column = 4 * MAX_ROUTES
    entries = present + 4 * WARP
    weights = entries + (1 + spec.alphas) * column
    routes, table = weights + MAX_TOKENS * column, present + spec.list_bytes
    return ActiveExperts(present, entries, entries + column, weights, routes, table)


def read_entry(active: ActiveExperts, expert_slot: Int32) -> tuple[Int32, Int32]:
    """Returns a slot's expert, and a word whose bit t says whether token t goes there."""
    entry = ptx.load(active.entries + 4 * expert_slot)[0]
    return entry >> MAX_TOKENS, entry


def read_weights(active: ActiveExperts, expert_slot: Int32) -> list[Float32]:
    """Loads the routing weights of the two tokens whose accumulators this thread holds."""
    first = expert_slot * MAX_TOKENS + (2 * cute.arch.lane_idx() & (MAX_TOKENS - 1))
    return ptx.load(active.weights + 4 * first, 2, Float32)


def _set_bits_if(wanted: Boolean, address: Int32, bits: Int32) -> None:
    ptx.asm("@$0 red.shared.or.b32 [$1], $2;", [wanted, address, bits])


def _count_ones(word: Int32) -> Int32:
    return ptx.asm("popc.b32 $0, $1;", [word], [Int32])[0]


def clear(spec: DirectSpec, active: ActiveExperts) -> None:
    """Empties the list. That needs no input, so FC1 does it before it waits for any."""
    thread = cute.arch.thread_idx()[0]
    ptx.store_if(thread < WARP + MAX_ROUTES, active.present + 4 * thread, Int32(0))
    if not spec.is_fc1:
        for first in range(0, MAX_ROUTES * MAX_TOKENS, spec.threads):
            ptx.store(active.weights + 4 * (first + thread), Int32(0))
    cute.arch.sync_threads()


@cute.jit
def weigh_route(args: DirectArgs, active: ActiveExperts, expert: Int32, expert_slot: Int32) -> None:
    """A token may name an expert twice. Its first route there then carries all the weight."""
    route = cute.arch.thread_idx()[0]
    token, slot = divide(route, args.top_k)
    weight, is_first = Float32(0.0), Boolean(True)
    for other in cutlass.range(route - slot, route - slot + args.top_k, unroll=1):
        its_expert, its_weight = ptx.load(active.routes + 8 * other, 2)
        if its_expert == expert:
            weight += its_weight.bitcast(Float32)
            is_first &= other >= route
    ptx.store_if(is_first, active.weights + 4 * (expert_slot * MAX_TOKENS + token), weight)


@cute.jit
def fill(spec: Constexpr[DirectSpec], args: DirectArgs, active: ActiveExperts) -> Int32:
    """Thread r lists route r. Returns the number of active experts, with no alphas yet."""
    route, lane = cute.arch.thread_idx()[0], cute.arch.lane_idx()
    is_route, id_at = route < args.routes, args.ids + Int64(route * args.id_bytes)
    low = ptx.load_if(is_route, id_at, [Int32(-1)])
    high = ptx.load_if(is_route & (args.id_bytes == 8), id_at + 4, [Int32(0)])
    token = divide(route, args.top_k)[0]
    expert, is_local = local_expert(args, low + high)
    expert = Int32(cutlass.select_(is_local, expert, Int32(-1)))
    if const_expr(not spec.is_fc1):
        weight = ptx.load_if(is_route, args.route_weights + Int64(route * 4), [Int32(0)])[0]
        ptx.store_if(is_route, active.routes + 8 * route, expert, weight)
    word, bit = expert >> 5, Int32(1) << (expert & 31)
    _set_bits_if(is_local, active.present + 4 * word, bit)
    cute.arch.sync_threads()

    counted = _count_ones(ptx.load(active.present + 4 * lane)[0])
    if route < MAX_ROUTES:
        below = cute.arch.shuffle_sync(warp_running_sum(counted) - counted, word & 31)
        if is_local:
            expert_slot = below + _count_ones(ptx.load(active.present + 4 * word)[0] & (bit - 1))
            _set_bits_if(
                is_local, active.entries + 4 * expert_slot, expert << MAX_TOKENS | 1 << token
            )
            if const_expr(not spec.is_fc1):
                weigh_route(args, active, expert, expert_slot)
    expert_slots = cute.arch.warp_redux_sync(counted, "add")
    cute.arch.sync_threads()
    return expert_slots


def fetch_alphas(
    spec: DirectSpec, args: DirectArgs, active: ActiveExperts, expert_slots: Int32
) -> list[Float32]:
    """Thread s starts to load the global scales of expert slot s."""
    if not spec.decoder.has_matrix_scales:
        return [Float32(1.0)] * spec.alphas
    expert_slot = cute.arch.thread_idx()[0]
    expert = read_entry(active, cutlass.min(expert_slot, MAX_ROUTES - 1))[0]
    address = args.global_scales + Int64(expert * (4 * spec.alphas))
    return ptx.load_if(expert_slot < expert_slots, address, [Float32(0.0)] * spec.alphas)


def leave_alphas(
    spec: DirectSpec, active: ActiveExperts, expert_slots: Int32, alphas: list[Float32]
) -> None:
    """Stores the fetched global scales where all threads can read them."""
    expert_slot = cute.arch.thread_idx()[0]
    scaled = [alpha * spec.decoder.weight_scale for alpha in alphas]
    ptx.store_if(
        expert_slot < expert_slots, active.alphas + expert_slot * (4 * spec.alphas), *scaled
    )
    cute.arch.sync_threads()
