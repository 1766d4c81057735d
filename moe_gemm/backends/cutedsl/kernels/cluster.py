"""What the CTAs of a cluster say to each other. Hopper has all of these instructions too."""

from dataclasses import dataclass, replace

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.ring import Barriers, PipelineState, Ring

MAIL_DEPTH = 2
MAIL_SLOT_BYTES = 8
_WORD_BYTES = 4
_LONGEST_SLEEP_NS = 10_000_000


def own_rank() -> Int32:
    """Returns this CTA's rank in its cluster."""
    return Int32(cute.arch.make_warp_uniform(cute.arch.block_idx_in_cluster()))


def address_in(rank: Int32, address: Int32) -> Int32:
    """The same place in another CTA's shared memory."""
    return ptx.asm("mapa.shared::cluster.u32 $0, $1, $2;", [address, rank], [Int32])[0]


def release_shared() -> None:
    """Lets this thread's next `arrive_in` hand over the accesses to this CTA's shared memory.

    A release that covers global memory too would cost a device-wide fence.
    """
    ptx.asm("fence.release.sync_restrict::shared::cta.cluster;")


def arrive_in(rank: Int32, barrier: Int32) -> None:
    """Arrives on another CTA's barrier. It hands over only what a fence before it has released."""
    opcode = "mbarrier.arrive.relaxed.cluster.shared::cluster.b64"
    ptx.asm(f"{opcode} _, [$0];", [address_in(rank, barrier)])


@dataclass(frozen=True)
class ClusterBarriers(Barriers):
    """Barriers on which other CTAs arrive. A wait orders accesses to shared memory only."""

    def wait(self, state: PipelineState) -> None:
        """Compiles to what a wait within the CTA does. A full acquire would also empty L1."""
        text = (
            "{ .reg .pred over;\nAGAIN:\n"
            "mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 "
            f"over, [$0], $1, {_LONGEST_SLEEP_NS};\n@!over bra.uni AGAIN;\n"
            "fence.acquire.sync_restrict::shared::cluster.cluster; }"
        )
        ptx.asm(text, [self.address(state), state.phase])


def across_ctas(ring: Ring) -> Ring:
    """The same ring, with writers or readers in other CTAs."""
    return replace(
        ring, full=ClusterBarriers(ring.full.base), empty=ClusterBarriers(ring.empty.base)
    )


@cute.jit
def await_readers(ring: Ring, state: PipelineState) -> None:
    """A writer's last step: the other CTAs' arrivals must land before this one exits."""
    for _ in cutlass.range(ring.depth, unroll=1):
        ring.acquire(state)
        state = ring.after(state)


def synchronise() -> None:
    """Waits for every thread of the cluster."""
    cute.arch.cluster_arrive()
    cute.arch.cluster_wait()


def meet() -> None:
    """The same, but hands over none of this thread's writes, and so needs no costly fence."""
    cute.arch.cluster_arrive_relaxed()
    cute.arch.cluster_wait()


def bulk_multicast(target: Int32, source: Int64, size: Int32, barrier: Int32, ranks: Int32) -> None:
    """Like `ptx.bulk_copy`, to the same place and barrier in each CTA whose bit is in `ranks`."""
    opcode = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
    text = f"{{ .reg .b16 mask; cvt.u16.u32 mask, $4;\n{opcode} [$0], [$1], $2, [$3], mask; }}"
    ptx.asm(text, [target, source, size, barrier, ranks])


def _send(mail: Ring, state: PipelineState, word: Int32, ctas: int) -> None:
    mail.acquire(state)
    opcode = "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32"
    for rank in map(Int32, range(1, ctas)):
        slot, barrier = (
            address_in(rank, at) for at in (mail.slot(state), mail.full.address(state))
        )
        ptx.asm(f"{opcode} [$0], $1, [$2];", [slot, word, barrier])


def _receive(mail: Ring, state: PipelineState) -> Int32:
    mail.full.arrive_expecting(state, Int32(_WORD_BYTES))
    mail.full.wait(state)
    word = ptx.load(mail.slot(state))[0]
    # Like a bulk copy, another SM's `st.async` does not queue behind this SM's loads.
    cute.arch.fence_view_async_shared()
    release_shared()
    arrive_in(Int32(0), mail.empty.address(state))
    return word


@cute.jit
def broadcast(
    mail: Ring, state: PipelineState, word: Int32, rank: Int32, ctas: Constexpr[int]
) -> Int32:
    """The word of rank 0, for one thread in each CTA.

    `mail` is a ring `across_ctas`, whose `empty` counts the other CTAs.
    """
    if rank == 0:
        _send(mail, state, word, ctas)
    else:
        word = _receive(mail, state)
    return word
