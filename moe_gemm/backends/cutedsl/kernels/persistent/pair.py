"""Two CTAs of a cluster that load their weights once, where both need the same.

On wide tiles of weights that need little decoding, L2's bandwidth sets the pace. The two CTAs take
consecutive tickets, which mostly stand for two token tiles of one expert and the same block. Each
then multicasts one panel to both. Only the weight loaders know of each other.
"""

from collections.abc import Callable
from dataclasses import dataclass

from cutlass import Boolean, Constexpr, Int32, Int64, cute

from moe_gemm.backends.cutedsl.kernels import cluster, ptx
from moe_gemm.backends.cutedsl.kernels.cluster import MAIL_DEPTH, MAIL_SLOT_BYTES, ClusterBarriers
from moe_gemm.backends.cutedsl.kernels.ring import BARRIER_BYTES, PipelineState, Ring
from moe_gemm.backends.cutedsl.kernels.scheduler import Work

BOTH_RANKS = 0b11
PAIR_BAND_TILES = 16
"""A block of such weights outweighs a token tile, so a wave reads least in a wider band."""


@dataclass(frozen=True)
class PairBarriers(ClusterBarriers):
    """A wait also orders the bulk copies and the wgmmas that follow, which costs no instruction."""

    def wait(self, state: PipelineState) -> None:
        """Waits for this lap's arrivals and bytes, from either CTA."""
        super().wait(state)
        ptx.asm("fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster;")


@dataclass(frozen=True)
class Pair:
    """`mail` brings rank 0's tickets. `ready` has a barrier per stage: the other's is free too."""

    rank: Int32
    mail: Ring
    ready: PairBarriers

    @staticmethod
    def at(base: Int32) -> "Pair":
        """Lays out `PAIR_BYTES`."""
        barriers = base + MAIL_DEPTH * MAIL_SLOT_BYTES
        mail = cluster.across_ctas(Ring.at(base, barriers, MAIL_DEPTH, MAIL_SLOT_BYTES))
        ready = PairBarriers(barriers + 2 * MAIL_DEPTH * BARRIER_BYTES)
        return Pair(cluster.own_rank(), mail, ready)

    @cute.jit
    def init(self, slot: Int32, stages: Constexpr[int]) -> None:
        """Thread s sets up slot s."""
        if slot < stages:
            self.ready.init(slot, 1)
        if slot < MAIL_DEPTH:
            self.mail.full.init(slot, 1)
            self.mail.empty.init(slot, 1)


@dataclass(frozen=True)
class Partner:
    """The other CTA of a pair, for the length of one tile."""

    pair: Pair
    has_work: Boolean
    shares_weights: Boolean

    @staticmethod
    def of(pair: Pair, work: Work, other: Work) -> "Partner":
        """Compares the two CTAs' work."""
        is_alike = (work.expert == other.expert) & (work.block == other.block)
        return Partner(pair, other.rows > 0, (other.rows > 0) & is_alike)

    @cute.jit
    def acquire(self, stages: Ring, state: PipelineState) -> None:
        """`Ring.acquire_for_bulk_copy` in both CTAs, unless the other has run out of work."""
        stages.acquire(state)
        ptx.asm("fence.proxy.async::generic.release.sync_restrict::shared::cta.cluster;")
        if self.has_work:
            cluster.arrive_in(self.pair.rank ^ 1, self.pair.ready.address(state))
            self.pair.ready.wait(state)

    @cute.jit
    def load(self, panel: Constexpr[int], copy: Constexpr[Callable[[int], None]]) -> None:
        """Calls `copy` with the mask of ranks to multicast to, unless the other has this panel."""
        if not self.shares_weights:
            copy(0)
        elif self.pair.rank == panel:
            copy(BOTH_RANKS)

    @cute.jit
    def finish(self, mail_state: PipelineState) -> None:
        """A loader that has run out of work stays for all that the other may still send it."""
        if self.pair.rank == 0:
            cluster.await_readers(self.pair.mail, mail_state)
        elif self.has_work:
            own_ticket(self.pair, mail_state, Int32(0))


def draw_tickets(pair: Pair | None, counter: Int64) -> Int32:
    """A CTA on its own draws one ticket. In a pair, rank 0 draws two."""
    if pair is None:
        return ptx.fetch_increment(counter)
    text = "@$2 atom.global.add.u32 $0, [$3], 2;"
    return ptx.asm(text, [Int32(0), pair.rank == 0, counter], [Int32], tied=1)[0]


def own_ticket(
    pair: Pair | None, mail_state: PipelineState, drawn: Int32
) -> tuple[Int32, PipelineState]:
    """This CTA's share of what was drawn. A pair's tickets differ in their lowest bit."""
    if pair is None:
        return drawn, mail_state
    first = cluster.broadcast(pair.mail, mail_state, drawn, pair.rank, 2)
    return first + pair.rank, pair.mail.after(mail_state)
