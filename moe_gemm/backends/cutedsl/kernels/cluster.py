"""What the CTAs of a cluster say to each other. Hopper has all of these instructions too."""

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.ring import Cursor, Ring

MAIL_DEPTH = 2
MAIL_SLOT_BYTES = 8


def own_rank() -> Int32:
    """Of this CTA in its cluster."""
    return Int32(cute.arch.make_warp_uniform(cute.arch.block_idx_in_cluster()))


def address_in(rank: Int32, address: Int32) -> Int32:
    """The same place in another CTA's shared memory."""
    return ptx.asm("mapa.shared::cluster.u32 $0, $1, $2;", [address, rank], [Int32])[0]


def arrive_in(rank: Int32, barrier: Int32) -> None:
    """Arrives on another CTA's barrier. It hands over no ordinary writes."""
    ptx.asm("mbarrier.arrive.shared::cluster.b64 _, [$0];", [address_in(rank, barrier)])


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


def _send(mail: Ring, cursor: Cursor, word: Int32, ctas: int) -> None:
    mail.acquire(cursor)
    for rank in map(Int32, range(1, ctas)):
        ptx.asm("st.shared::cluster.b32 [$0], $1;", [address_in(rank, mail.slot(cursor)), word])
        barrier = address_in(rank, mail.full.address(cursor))
        ptx.asm("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [$0];", [barrier])


@cute.jit
def _receive(mail: Ring, cursor: Cursor) -> Int32:
    text = "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 $0, [$1], $2;"
    while not ptx.asm(text, [mail.full.address(cursor), cursor.phase], [cutlass.Boolean])[0]:
        pass
    word = ptx.load(mail.slot(cursor))[0]
    arrive_in(Int32(0), mail.empty.address(cursor))
    return word


@cute.jit
def broadcast(mail: Ring, cursor: Cursor, word: Int32, rank: Int32, ctas: Constexpr[int]) -> Int32:
    """The word of rank 0, for one thread in each CTA. `mail.empty` counts the other CTAs."""
    if rank == 0:
        _send(mail, cursor, word, ctas)
    else:
        word = _receive(mail, cursor)
    return word
