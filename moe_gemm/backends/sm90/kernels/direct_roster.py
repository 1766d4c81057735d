"""In place of the sort, every CTA of a direct kernel lists the active experts for itself."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, const_expr, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.scheduler import divide
from moe_gemm.backends.cutedsl.kernels.sort import local_expert, warp_running_sum
from moe_gemm.backends.cutedsl.kernels.specs import WARP
from moe_gemm.backends.sm90.kernels.direct_spec import (
    MAX_ROUTES,
    MAX_TOKENS,
    DirectArgs,
    DirectSpec,
)


@dataclass(frozen=True)
class Roster:
    """Addresses in shared memory. Active experts have *seats*, in the order of their indices.

    Attributes:
        present: A bit for each local expert.
        entries: For each seat, the expert, and below it a bit for each token that goes there.
        alphas: For each seat, its global scales.
        weights: In FC2, for each seat, each token's routing weight or zero.
        routes: In FC2, for each route, its local expert and its routing weight.
    """

    present: Int32
    entries: Int32
    alphas: Int32
    weights: Int32
    routes: Int32


def carve_roster(spec: DirectSpec, present: Int32) -> Roster:
    """Lays out `spec.roster_bytes`."""
    column = 4 * MAX_ROUTES
    entries = present + 4 * WARP
    weights = entries + (1 + spec.alphas) * column
    return Roster(present, entries, entries + column, weights, weights + MAX_TOKENS * column)


def read_entry(roster: Roster, seat: Int32) -> tuple[Int32, Int32]:
    """A seat's expert, and a word whose bit t says whether token t goes there."""
    entry = ptx.load(roster.entries + 4 * seat)[0]
    return entry >> MAX_TOKENS, entry


def read_weights(roster: Roster, seat: Int32) -> list[Float32]:
    """Those of the two tokens whose sums this thread holds."""
    first = seat * MAX_TOKENS + (2 * cute.arch.lane_idx() & (MAX_TOKENS - 1))
    return ptx.load(roster.weights + 4 * first, 2, Float32)


def _set_bits_if(wanted: Boolean, address: Int32, bits: Int32) -> None:
    ptx.asm("@$0 red.shared.or.b32 [$1], $2;", [wanted, address, bits])


def _count_ones(word: Int32) -> Int32:
    return ptx.asm("popc.b32 $0, $1;", [word], [Int32])[0]


def clear_roster(spec: DirectSpec, roster: Roster) -> None:
    """Needs no input, so FC1 does it before it waits for the kernel before."""
    thread = cute.arch.thread_idx()[0]
    ptx.store_if(thread < WARP + MAX_ROUTES, roster.present + 4 * thread, Int32(0))
    if not spec.is_fc1:
        for first in range(0, MAX_ROUTES * MAX_TOKENS, spec.threads):
            ptx.store(roster.weights + 4 * (first + thread), Int32(0))
    cute.arch.sync_threads()


@cute.jit
def weigh_route(args: DirectArgs, roster: Roster, expert: Int32, seat: Int32) -> None:
    """A token may name an expert twice. Its first route there then carries all the weight."""
    route = cute.arch.thread_idx()[0]
    token, slot = divide(route, args.top_k)
    weight, is_first = Float32(0.0), Boolean(True)
    for other in cutlass.range(route - slot, route - slot + args.top_k, unroll=1):
        its_expert, its_weight = ptx.load(roster.routes + 8 * other, 2)
        if its_expert == expert:
            weight += its_weight.bitcast(Float32)
            is_first &= other >= route
    ptx.store_if(is_first, roster.weights + 4 * (seat * MAX_TOKENS + token), weight)


@cute.jit
def fill_roster(spec: Constexpr[DirectSpec], args: DirectArgs, roster: Roster) -> Int32:
    """Thread r takes route r. Returns the number of seats; the alphas are still to come."""
    route, lane = cute.arch.thread_idx()[0], cute.arch.lane_idx()
    is_route, id_at = route < args.routes, args.ids + Int64(route * args.id_bytes)
    low = ptx.load_if(is_route, id_at, [Int32(-1)])
    high = ptx.load_if(is_route & (args.id_bytes == 8), id_at + 4, [Int32(0)])
    token = divide(route, args.top_k)[0]
    expert, is_local = local_expert(args, low + high)
    expert = Int32(cutlass.select_(is_local, expert, Int32(-1)))
    if const_expr(not spec.is_fc1):
        weight = ptx.load_if(is_route, args.route_weights + Int64(route * 4), [Int32(0)])[0]
        ptx.store_if(is_route, roster.routes + 8 * route, expert, weight)
    word, bit = expert >> 5, Int32(1) << (expert & 31)
    _set_bits_if(is_local, roster.present + 4 * word, bit)
    cute.arch.sync_threads()

    counted = _count_ones(ptx.load(roster.present + 4 * lane)[0])
    if route < MAX_ROUTES:
        below = cute.arch.shuffle_sync(warp_running_sum(counted) - counted, word & 31)
        if is_local:
            seat = below + _count_ones(ptx.load(roster.present + 4 * word)[0] & (bit - 1))
            _set_bits_if(is_local, roster.entries + 4 * seat, expert << MAX_TOKENS | 1 << token)
            if const_expr(not spec.is_fc1):
                weigh_route(args, roster, expert, seat)
    seats = cute.arch.warp_redux_sync(counted, "add")
    cute.arch.sync_threads()
    return seats


def fetch_alphas(spec: DirectSpec, args: DirectArgs, roster: Roster, seats: Int32) -> list[Float32]:
    """Thread s starts to load those of seat s."""
    seat = cute.arch.thread_idx()[0]
    expert = read_entry(roster, cutlass.min(seat, MAX_ROUTES - 1))[0]
    address = args.global_scales + Int64(expert * (4 * spec.alphas))
    return ptx.load_if(seat < seats, address, [Float32(0.0)] * spec.alphas)


def leave_alphas(spec: DirectSpec, roster: Roster, seats: Int32, alphas: list[Float32]) -> None:
    """Puts them where all threads can read them."""
    seat = cute.arch.thread_idx()[0]
    scaled = [alpha * spec.decoder.weight_scale for alpha in alphas]
    ptx.store_if(seat < seats, roster.alphas + seat * (4 * spec.alphas), *scaled)
    cute.arch.sync_threads()
