"""A running kernel, its clusters and their CTAs."""

import math
from collections import deque
from functools import cached_property, reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from tests.ptxsim.barriers import MBARRIER_BYTES, Mbarrier, Meeting
from tests.ptxsim.clocks import NOTHING, SHARED, Clock, Proxy, including, join
from tests.ptxsim.decoder import SHARED_BASE, Program
from tests.ptxsim.faults import KernelError, Kind, require
from tests.ptxsim.lanes import WARP
from tests.ptxsim.launch import KernelLaunch, argument_bytes
from tests.ptxsim.memory import RANK_SHIFT, SHARED_START, Region, padded
from tests.ptxsim.shadow import END_OF_TIME, Shadow
from tests.ptxsim.tensor_memory import TensorMemory
from tests.ptxsim.warp import Warp

if TYPE_CHECKING:
    from tests.ptxsim.machine import Machine

Index = tuple[int, ...]
_SHARED_READERS = 32


def _indices(shape: Index) -> list[Index]:
    """With x changing fastest."""
    return [index[::-1] for index in np.ndindex(shape[::-1])]


class Grid:
    def __init__(
        self, machine: "Machine", launch: KernelLaunch, program: Program, earlier: list["Grid"]
    ) -> None:
        self.machine, self.launch, self.program, self.earlier = machine, launch, program, earlier
        module = program.module
        fits = launch.threads % WARP == 0 and module.threads in (None, launch.threads)
        require(fits, Kind.ILLEGAL, f"{launch.name} cannot have {launch.threads} threads")
        arguments, count = launch.arguments, len(module.parameters)
        if len(arguments) != count:
            # From 4.9 on, CuTeDSL leaves out the parameters that a kernel never reads.
            arguments = [argument for argument in arguments if argument is not None]
        require(len(arguments) == count, Kind.ILLEGAL, f"{launch.name} has {count} arguments")
        self.arguments = [
            argument_bytes(argument, parameter.size)
            for argument, parameter in zip(arguments, module.parameters, strict=True)
        ]
        self.clusters, rest = zip(*map(divmod, launch.grid, launch.cluster), strict=True)
        require(not any(rest), Kind.ILLEGAL, f"the grid of {launch.name} is not whole clusters")
        self.unstarted = deque(_indices(self.clusters))
        self.unfinished = self.untriggered = math.prod(launch.grid)
        self.executed = bytearray(len(program.code))
        self.waiters: list[Any] = []
        self.start_clock: Clock = NOTHING
        self.trigger_clock: Clock = NOTHING
        """The grids that are known to have ended before the next one may start."""
        self.awaited_clock: Clock = NOTHING
        self.cta_group: str | None = None
        self._agents: list[int] = []

    def add_agents(self, name: str, count: int, proxy: Proxy) -> int:
        first = self.machine.agents.add(name, count, proxy)
        self._agents += range(first, first + count)
        return first

    def try_to_open(self) -> bool:
        """Whether the stream lets this grid's CTAs start; also sets what they know."""
        if self.earlier and self.launch.programmatic:
            ahead = self.earlier[-1]
            self.start_clock = join(ahead.start_clock, ahead.trigger_clock)
            return not ahead.untriggered
        if any(grid.unfinished for grid in self.earlier):
            return False
        self.start_clock = reduce(join, (grid.end_clock for grid in self.earlier), NOTHING)
        return True

    @cached_property
    def end_clock(self) -> Clock:
        """The end of a kernel flushes all its writes, for every proxy."""
        known = join(self.start_clock, self.awaited_clock)
        clock = including(known, np.array(self._agents), END_OF_TIME)
        clock[:, self._agents] = END_OF_TIME
        return clock


class Cluster:
    def __init__(self, grid: Grid, index: Index, sms: list[int]) -> None:
        self.meeting = Meeting(None)
        self.pair_meetings: dict[int, Meeting] = {}
        """By the first CTA's rank: where a pair's warps meet to manage tensor memory."""
        self.ctas = [
            Cta(grid, self, index, rank, place, sm)
            for rank, (place, sm) in enumerate(zip(_indices(grid.launch.cluster), sms, strict=True))
        ]

    def member(self, rank: int) -> "Cta":
        require(0 <= rank < len(self.ctas), Kind.OUT_OF_BOUNDS, f"the cluster has no CTA {rank}")
        self.ctas[rank].require_running()
        return self.ctas[rank]

    def members(self, mask: int) -> list["Cta"]:
        require(mask, Kind.ILLEGAL, "an empty multicast mask")
        return [self.member(rank) for rank in range(mask.bit_length()) if mask >> rank & 1]

    def check_meeting(self) -> None:
        if self.meeting.has_everyone([warp for cta in self.ctas for warp in cta.warps]):
            meeting, self.meeting = self.meeting, Meeting(None)
            meeting.over = True
            self.ctas[0].machine.wake(meeting.waiters)


class Cta:
    def __init__(
        self, grid: Grid, cluster: Cluster, cluster_index: Index, rank: int, place: Index, sm: int
    ) -> None:
        self.grid, self.cluster, self.machine = grid, cluster, grid.machine
        self.rank, self.sm = rank, sm
        launch = grid.launch
        index = tuple(
            c * n + p for c, n, p in zip(cluster_index, launch.cluster, place, strict=True)
        )
        self.name = f"{launch.name} CTA {index if launch.grid[1:] != (1, 1) else index[0]}"
        self.shared_base = (rank << RANK_SHIFT) + SHARED_START
        vectors = {
            "tid": (0, 0, 0),
            "ntid": (launch.threads, 1, 1),
            "ctaid": index,
            "nctaid": launch.grid,
            "clusterid": cluster_index,
            "nclusterid": grid.clusters,
            "cluster_ctaid": place,
            "cluster_nctaid": launch.cluster,
        }
        self.specials = {
            SHARED_BASE: self.shared_base,
            "%cluster_ctarank": rank,
            "%cluster_nctarank": math.prod(launch.cluster),
            **{f"%{k}.{axis}": v[i] for k, v in vectors.items() for i, axis in enumerate("xyz")},
        }
        name, size = f"the shared memory of {self.name}", launch.shared_bytes
        shadow = Shadow(name, padded(size), self.machine.agents, _SHARED_READERS, SHARED)
        self.shared = Region(name, size, shadow)
        self.shared.off_limits = np.zeros(padded(size), bool)
        self.tensor_memory = TensorMemory(self.name, self.machine.agents)
        self.mbarriers: dict[int, Mbarrier] = {}
        self.meetings: dict[int, Meeting] = {}
        self.has_triggered = False
        self.writers = np.zeros(0, int)
        """The agents of its warps."""
        self.warps = [Warp(self, index) for index in range(launch.threads // WARP)]

    def add_agents(self, name: str, proxy: Proxy) -> int:
        """One for each lane of a warp."""
        first = self.grid.add_agents(name + " lane {lane}", WARP, proxy)
        self.writers = np.append(self.writers, first + np.arange(WARP))
        return first

    def require_running(self) -> None:
        if not self.warps:
            raise KernelError(Kind.RACE, f"{self.name} has exited while its memory is in use")

    def owner(self, address: int, *, remote: bool) -> "Cta":
        """The CTA that a shared address lies in. Only `shared::cluster` may be `remote`."""
        rank = address % (1 << 32) >> RANK_SHIFT
        if rank != self.rank and not remote:
            raise KernelError(Kind.OUT_OF_BOUNDS, f"{address:#x} is not this CTA's shared memory")
        return self.cluster.member(rank)

    def locate(self, addresses: np.ndarray, *, remote: bool) -> tuple[Region, np.ndarray]:
        owner = self.owner(int(addresses[0]), remote=remote)
        return owner.shared, addresses % (1 << 32) - owner.shared_base

    def mbarrier(self, address: int) -> Mbarrier:
        """This CTA's, at the offset that `address` has in its own."""
        offset = address % (1 << RANK_SHIFT) - SHARED_START
        if offset not in self.mbarriers:
            kind = Kind.MISALIGNED if offset % MBARRIER_BYTES else Kind.UNINITIALISED
            raise KernelError(kind, f"there is no mbarrier at byte {offset} of {self.name}")
        return self.mbarriers[offset]

    def pair(self) -> list["Cta"]:
        return [self.cluster.member(self.rank & ~1), self.cluster.member(self.rank | 1)]

    def check_meetings(self) -> None:
        for number, meeting in list(self.meetings.items()):
            if meeting.has_everyone(self.warps):
                del self.meetings[number]
                meeting.over = True
                self.machine.wake(meeting.waiters)

    def trigger(self, ended_grids: Clock) -> None:
        """The first thread to ask speaks for the CTA."""
        if not self.has_triggered:
            self.has_triggered = True
            self.grid.untriggered -= 1
            self.grid.trigger_clock = join(self.grid.trigger_clock, ended_grids)
            self.machine.start_clusters()

    def retire(self, warp: Warp) -> None:
        reads = warp.streams.get("bulk read")
        if reads and (reads.issued > reads.awaited).any():
            raise KernelError(Kind.RACE, "the warp exits while a bulk store reads shared memory")
        self.warps.remove(warp)
        self.check_meetings()
        self.cluster.check_meeting()
        if not self.warps:
            self.tensor_memory.require_free()
            for barrier in self.mbarriers.values():
                barrier.require_quiet()
            self.grid.unfinished -= 1
            if not self.grid.unfinished:
                self.machine.wake(self.grid.waiters)
            self.trigger(warp.ended_grids)
            self.machine.vacate(self)
