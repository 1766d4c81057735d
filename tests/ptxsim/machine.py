"""Runs the launches of one stream, with warps and late completions in a seeded random order."""

import heapq
import itertools
import math
import random
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tests.ptxsim import ops  # noqa: F401 - registers the instruction forms
from tests.ptxsim.clocks import Agents
from tests.ptxsim.decoder import Program
from tests.ptxsim.faults import KernelError, Kind, Leniency, require
from tests.ptxsim.grid import Cluster, Cta, Grid
from tests.ptxsim.launch import KernelLaunch
from tests.ptxsim.memory import SHARED_START, GlobalMemory
from tests.ptxsim.parser import parse
from tests.ptxsim.warp import Stream, Warp

SM_SHARED_BYTES = 228 * 1024
SMALLER_SHARED_BYTES = {"sm_120": 100 * 1024, "sm_121": 100 * 1024}
SM_THREADS = 2048
MAX_QUIET_TURNS = 100_000
"""Turns with no store, finished barrier or new CTA, after which the run counts as a livelock."""
_MAX_STEPS_PER_TURN = 4
_LATENCY = 10.0
"""Of a typical asynchronous operation, in turns of a typical warp."""


@lru_cache(maxsize=8)
def load_program(ptx: str) -> Program:
    return Program(parse(ptx))


class Machine:
    """A device with `sm_count` SMs. Allocate in `memory`, then `run`."""

    def __init__(
        self, seed: int, sm_count: int, allowed: Collection[Leniency] = (), arch: str = "sm_90"
    ) -> None:
        self.sm_shared_bytes = SMALLER_SHARED_BYTES.get(arch, SM_SHARED_BYTES)
        self.random, self.sm_count, self.allowed = random.Random(seed), sm_count, allowed
        self.agents = Agents()
        self.memory = GlobalMemory(self.agents)
        self.forms: set[str] = set()
        """The opcodes and descriptor modes that have been executed."""
        self._sms: list[list[Cta]] = [[] for _ in range(sm_count)]
        self._grids: list[Grid] = []
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._now, self._quiet_turns = 0.0, 0

    def run(self, launches: Sequence[KernelLaunch]) -> None:
        """Raises `KernelError` at the first fault."""
        for launch in launches:
            self._grids.append(Grid(self, launch, load_program(launch.ptx), list(self._grids)))
        self.start_clusters()
        with np.errstate(all="ignore"):
            while self._events and self._quiet_turns < MAX_QUIET_TURNS:
                self._now, _, event = heapq.heappop(self._events)
                event()
        if any(grid.unfinished for grid in self._grids):
            raise KernelError(Kind.DEADLOCK, self._describe_standstill())
        for grid in self._grids:
            executed = itertools.compress(grid.program.code, grid.executed)
            self.forms.update(instruction.statement.opcode for instruction in executed)
            self.forms.add(f"cluster of {math.prod(grid.launch.cluster)}")

    def start_clusters(self) -> None:
        """Starts as many as the stream allows and the SMs have room for."""
        for grid in self._grids:
            while grid.unstarted and grid.try_to_open() and (sms := self._room_for(grid.launch)):
                for cta in Cluster(grid, grid.unstarted.popleft(), sms).ctas:
                    self._sms[cta.sm].append(cta)
                    self._quiet_turns = 0
                    for warp in cta.warps:
                        self._schedule(warp)

    def vacate(self, cta: Cta) -> None:
        self._sms[cta.sm].remove(cta)
        self.start_clusters()

    def wake(self, waiters: list[Any]) -> None:
        self._quiet_turns = 0
        for warp, path in waiters:
            path.blocked = False
            self._schedule(warp)
        waiters.clear()

    def later(self, warp: Warp, complete: Callable[[], None], after: Stream | None = None) -> None:
        """Completes the warp's current instruction late, and in order within `after`."""
        instruction = warp.instruction

        def event() -> None:
            try:
                complete()
            except KernelError as error:
                error.where = warp.where(instruction)
                raise

        time = self._now + _LATENCY * self.random.lognormvariate(0, 1.5)
        if after:
            time = after.last_signal = max(time, after.last_signal)
        heapq.heappush(self._events, (time, next(self._order), event))

    def _schedule(self, warp: Warp) -> None:
        if not warp.scheduled:
            warp.scheduled = True
            time = self._now + warp.slowness * self.random.expovariate(1)
            heapq.heappush(self._events, (time, next(self._order), partial(self._turn, warp)))

    def _turn(self, warp: Warp) -> None:
        warp.scheduled = False
        self._quiet_turns += 1
        if all(warp.step() for _ in range(self.random.randint(1, _MAX_STEPS_PER_TURN))):
            self._schedule(warp)

    def _room_for(self, launch: KernelLaunch) -> list[int]:
        def fits(residents: list[Cta]) -> bool:
            launches = [launch, *(cta.grid.launch for cta in residents)]
            shared = sum(other.shared_bytes + SHARED_START for other in launches)
            threads = sum(other.threads for other in launches)
            return shared <= self.sm_shared_bytes and threads <= SM_THREADS

        count = math.prod(launch.cluster)
        require(fits([]) and count <= len(self._sms), Kind.ILLEGAL, f"{launch.name} does not fit")
        free = [sm for sm, residents in enumerate(self._sms) if fits(residents)]
        free.sort(key=lambda sm: len(self._sms[sm]))
        return free[:count] if len(free) >= count else []

    def _describe_standstill(self) -> str:
        lines = ["no warp can make progress"]
        for cta in itertools.chain(*self._sms):
            lines += [str(barrier) for barrier in cta.mbarriers.values() if barrier.waiters]
            places = {path.pc: warp for warp in reversed(cta.warps) for path in warp.paths}
            lines += [warp.where(warp.code[pc]) for pc, warp in sorted(places.items())]
        return "\n  ".join(lines)
