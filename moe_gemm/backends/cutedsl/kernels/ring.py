"""A ring of shared-memory slots, handed from writers to readers and back by mbarriers."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

BARRIER_BYTES = 8


def barrier_pointer(address: Int32) -> cute.Pointer:
    """An mbarrier in the form that `cute.arch` takes."""
    return cute.make_ptr(Int64, address, cutlass.AddressSpace.smem, assumed_align=BARRIER_BYTES)


class PipelineState(NamedTuple):
    """A position in a ring. It is immutable: state changed inside a helper's loop is lost."""

    slot: Int32
    phase: Int32


def initial_state() -> PipelineState:
    """Where writers and readers start."""
    return PipelineState(Int32(0), Int32(0))


@dataclass(frozen=True)
class Barriers:
    """One mbarrier per slot."""

    base: Int32

    def address(self, state: PipelineState) -> Int32:
        """The barrier of the state's slot."""
        return self.base + state.slot * BARRIER_BYTES

    def init(self, slot: Int32, arrivals: Int32 | int) -> None:
        """Sets how many arrivals complete a phase."""
        cute.arch.mbarrier_init(barrier_pointer(self.base + slot * BARRIER_BYTES), arrivals)

    def wait(self, state: PipelineState) -> None:
        """Waits for this lap's arrivals."""
        cute.arch.mbarrier_wait(barrier_pointer(self.address(state)), state.phase)

    def arrive(self, state: PipelineState) -> None:
        """Arrives for the calling thread."""
        cute.arch.mbarrier_arrive(barrier_pointer(self.address(state)))

    def arrive_expecting(self, state: PipelineState, size: Int32) -> None:
        """Arrives, and holds the phase open until bulk copies of `size` bytes have landed."""
        cute.arch.mbarrier_arrive_and_expect_tx(barrier_pointer(self.address(state)), size)

    def arrive_after_copies(self, state: PipelineState) -> None:
        """Arrives once the calling thread's `cp.async` copies have landed."""
        cute.arch.cp_async_mbarrier_arrive_noinc(barrier_pointer(self.address(state)))

    @cute.jit
    def arrive_for_warp(self, state: PipelineState) -> None:
        """Arrives once, after every lane's earlier accesses."""
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            self.arrive(state)


@dataclass(frozen=True)
class Ring:
    """Writers `acquire` a slot and arrive on `full`; readers wait on that and arrive on `empty`."""

    data: Int32
    full: Barriers
    empty: Barriers
    depth: Constexpr[int]
    slot_bytes: Constexpr[int]

    @staticmethod
    def at(data: Int32, barriers: Int32, depth: int, slot_bytes: int) -> "Ring":
        """A ring with its `2 * depth` barriers at `barriers`."""
        empty = barriers + depth * BARRIER_BYTES
        return Ring(data, Barriers(barriers), Barriers(empty), depth, slot_bytes)

    def slot(self, state: PipelineState) -> Int32:
        """The address of the state's slot."""
        return self.data + state.slot * self.slot_bytes

    def acquire(self, state: PipelineState) -> None:
        """Waits until the previous lap's readers are done; on the first lap, not at all."""
        self.empty.wait(PipelineState(state.slot, state.phase ^ 1))

    def acquire_for_bulk_copy(self, state: PipelineState) -> None:
        """`acquire`, for a slot that warps read with loads and the copy engine overwrites.

        A reader's arrival can pass its own loads, which other kernels on the SM may hold up for
        long. Stores queue behind those loads, but a bulk copy does so only after a proxy fence.
        """
        self.acquire(state)
        cute.arch.fence_view_async_shared()

    def after(self, state: PipelineState) -> PipelineState:
        """The next position."""
        wraps = state.slot == self.depth - 1
        slot = cutlass.select_(wraps, Int32(0), state.slot + 1)
        return PipelineState(Int32(slot), state.phase ^ Int32(wraps))
