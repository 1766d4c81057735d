"""A warp: its registers, its divergent paths and its asynchronous work."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tests.ptxsim.clocks import (
    NOTHING,
    TENSOR,
    Clock,
    LaneClocks,
    Proxy,
    WarpClocks,
    including,
    join,
    only,
)
from tests.ptxsim.decoder import Instruction, Pointer
from tests.ptxsim.faults import KernelError, Kind, Leniency, require
from tests.ptxsim.lanes import ALL, LANE_IDS, WARP, Lanes, lanes_of, mask_of
from tests.ptxsim.shadow import Access

if TYPE_CHECKING:
    from tests.ptxsim.grid import Cta

_SPIN_BRANCHES = 3
"""A poll that is repeated within this many branches is a spin loop."""


class Jump(NamedTuple):
    target: int | None
    """None ends the lanes."""


class Block(NamedTuple):
    """The instruction runs again once `waiters` is woken."""

    waiters: list[Any]


Signal = Jump | Block


@dataclass(eq=False)
class Path:
    """Lanes that run together."""

    pc: int
    mask: int
    blocked: bool = False


class Stream:
    """A warp's asynchronous operations of one kind, with an agent and commit groups per lane."""

    def __init__(self, first_agent: int) -> None:
        self.first_agent, self.time = first_agent, 0
        self.groups: list[list[int]] = [[] for _ in range(WARP)]
        self.issued = np.zeros(WARP, np.int32)
        self.awaited = np.zeros(WARP, np.int32)
        self.last_signal = 0.0

    def issue(self, lanes: np.ndarray | int) -> None:
        self.time += 1
        self.issued[lanes] = self.time

    def commit(self, lanes: np.ndarray) -> None:
        for lane in lanes.tolist():
            self.groups[lane].append(self.time)

    def wait(self, lanes: np.ndarray, pending: int) -> Clock:
        """What is known once each lane has at most `pending` groups left."""
        for lane in lanes.tolist():
            if len(groups := self.groups[lane]) > pending:
                self.awaited[lane] = max(self.awaited[lane], groups[-pending - 1])
        return including(NOTHING, lanes + self.first_agent, self.awaited[lanes])

    def so_far(self, clock: Clock, lanes: np.ndarray) -> Clock:
        """`clock`, with all that these lanes have issued."""
        return including(clock, lanes + self.first_agent, self.time)


class Warp:
    def __init__(self, cta: "Cta", index: int) -> None:
        self.cta, self.index, self.machine = cta, index, cta.machine
        self.name = f"{cta.name} warp {index}"
        program = cta.grid.program
        self.code = program.code
        self.values, self.taints = list(program.values), list(program.taints)
        specials = {**cta.specials, "%tid.x": LANE_IDS + WARP * index, "%laneid": LANE_IDS}
        for name, place in program.specials:
            self.values[place] = np.full(WARP, specials[name], self.values[place].dtype)
        first_thread = cta.add_agents(self.name, Proxy.GENERIC)
        self.clocks = WarpClocks(first_thread, cta.grid.start_clock)
        self.paths, self.live = [Path(0, ALL)], ALL
        self.lanes: Lanes = lanes_of(ALL)
        self.instruction: Instruction = self.code[0]
        self.streams: dict[str, Stream] = {}
        self.in_flight: dict[int, tuple[str, int]] = {}
        """Registers that an asynchronous operation is still filling: its stream and time."""
        self.rendezvous: dict[str, Any] = {}
        """The barriers at which the warp has arrived and has yet to wait."""
        self.ended_grids: Clock = NOTHING
        self.released = LaneClocks()
        """What fences have released, for a relaxed arrival to hand over."""
        self.observed = LaneClocks()
        """What relaxed waits have seen, for a fence to acquire."""
        self.tensor_view = LaneClocks()
        """What was known at the last `tcgen05.fence::after_thread_sync`."""
        self.loads_done: Clock = NOTHING
        """The loads from tensor memory that have been waited for."""
        self.local_data = np.zeros((WARP, program.module.local.size), np.uint8)
        self.local_garbage = np.ones(self.local_data.shape, bool)
        self.needs_wgmma_fence = True
        self.scheduled, self.slowness = False, self.machine.random.lognormvariate(0, 1)
        self._branches = 0
        self._last_poll: tuple[Hashable, int] = (None, 0)

    def write(self, register: int, value: np.ndarray, taint: int = 0) -> None:
        """Values are never changed in place, so registers may share them."""
        lanes = self.lanes
        if lanes.mask != ALL:
            value = np.where(lanes.flags, value, self.values[register])
            taint = taint & lanes.taint | self.taints[register] & ~lanes.taint
        self.values[register], self.taints[register] = value, taint

    def defined(self, register: int, purpose: str) -> np.ndarray:
        """The active lanes' values, which decide something and so must not be garbage."""
        if self.taints[register] & self.lanes.taint:
            raise KernelError(Kind.UNINITIALISED, f"garbage decides {purpose}")
        return self.values[register][self.lanes.ids]

    def uniform(self, register: int, purpose: str) -> int:
        values = set(self.defined(register, purpose).tolist())
        require(len(values) == 1, Kind.ILLEGAL, f"the lanes disagree on {purpose}")
        return int(values.pop())

    def addresses(self, pointer: Pointer) -> np.ndarray:
        return self.defined(pointer.register, "an address").astype(np.int64) + pointer.offset

    def address(self, pointer: Pointer) -> int:
        return self.uniform(pointer.register, "an address") + pointer.offset

    @contextmanager
    def only(self, mask: int) -> Iterator[None]:
        """Narrows the active lanes for a while."""
        together, self.lanes = self.lanes, lanes_of(mask)
        yield
        self.lanes = together

    def each_lane(self, *, shuffled: bool = False) -> Iterator[int]:
        """Makes each active lane the only one in turn."""
        lanes = self.lanes.ids.tolist()
        if shuffled:
            self.machine.random.shuffle(lanes)
        for lane in lanes:
            with self.only(1 << lane):
                yield lane

    def stream(self, name: str, proxy: Proxy = Proxy.ASYNC) -> Stream:
        if name not in self.streams:
            self.streams[name] = Stream(self.cta.add_agents(f"a {name} of {self.name}", proxy))
        return self.streams[name]

    def access(self) -> Access:
        """An ordinary access, with one piece per active lane."""
        mask, ids = self.lanes.mask, self.lanes.ids
        views = [(lanes_of(m).flags[ids], clock) for m, clock in self.clocks.views if m & mask]
        threads = self.clocks.threads(mask)[:, None]
        line = self.instruction.statement.line
        return Access(threads, self.clocks.time, line, views, threads, self)

    def async_access(self, name: str, sees: Proxy, *, in_order: bool) -> Access:
        """Issues an operation for the active lanes together."""
        stream, lane = self.stream(name), int(self.lanes.ids[0])
        stream.issue(lane)
        agent, views = stream.first_agent + lane, [(None, self.clocks.release(self.lanes.mask))]
        line = self.instruction.statement.line
        return Access(agent, stream.time, line, views, agent if in_order else 0, stream, sees)

    def complete(self, name: str, time: int) -> Clock:
        """The warp's operations of one stream are complete up to `time`. Nobody knows it yet."""
        self.in_flight = {
            r: op for r, op in self.in_flight.items() if op[0] != name or op[1] > time
        }
        return including(NOTHING, self.stream(name).first_agent, time)

    def settle(self, name: str, time: int) -> None:
        """The same, and all its lanes know it."""
        self.clocks.acquire(ALL, self.complete(name, time))

    def allows(self, leniency: Leniency) -> bool:
        return leniency in self.machine.allowed

    def release_relaxed(self) -> Clock:
        """What a relaxed arrival hands over. The order of execution is enough for tensor memory."""
        mask = self.lanes.mask
        return join(self.released.known(mask), only(self.clocks.release(mask), TENSOR))

    def is_spinning(self, state: Hashable) -> bool:
        """Whether this poll repeats the last one, and would find `state` unchanged."""
        poll = (self.instruction.statement.line, self.lanes.mask, state)
        (last, branches), self._last_poll = self._last_poll, (poll, self._branches)
        return poll == last and self._branches - branches <= _SPIN_BRANCHES

    def where(self, instruction: Instruction) -> str:
        statement = instruction.statement
        return f"{self.name}, line {statement.line}: {statement.text[:160]}"

    def step(self) -> bool:
        """Runs the ready path with the lowest pc as far as a branch. False if none is ready."""
        path, stop = self._choose()
        if path is None:
            return False
        try:
            self._run(path, stop)
        except KernelError as error:
            error.where = error.where or self.where(self.instruction)
            raise
        return True

    def _choose(self) -> tuple[Path | None, int]:
        if len(self.paths) > 1:
            ready: dict[int, Path] = {}
            for path in [path for path in self.paths if not path.blocked]:
                if ready.setdefault(path.pc, path) is not path:
                    ready[path.pc].mask |= path.mask
                    self.paths.remove(path)
            self.paths.sort(key=lambda path: path.pc)
        for path in self.paths:
            if not path.blocked and (path.mask == self.live or not self.code[path.pc].converges):
                later = (other.pc for other in self.paths if other.pc > path.pc)
                return path, next(later, len(self.code))
        return None, 0

    def _run(self, path: Path, stop: int) -> None:
        lanes, diverged = lanes_of(path.mask), path.mask != self.live
        executed = self.cta.grid.executed
        for pc in range(path.pc, stop):
            self.instruction = instruction = self.code[pc]
            self.lanes, path.pc = lanes, pc
            if diverged and instruction.converges:
                return
            if instruction.guard is not None and not self._apply_guard(instruction):
                continue
            if self.in_flight and not self.in_flight.keys().isdisjoint(instruction.reads):
                self._read_in_flight(instruction)
            executed[pc] = True
            if (signal := instruction.action(self)) is not None:
                self._follow(path, signal)
                return
        require(stop < len(self.code), Kind.ILLEGAL, "the code ends with no ret")
        path.pc = stop

    def _apply_guard(self, instruction: Instruction) -> bool:
        mask = self.lanes.mask
        if self.taints[instruction.guard] & mask:
            raise KernelError(Kind.UNINITIALISED, "garbage decides a branch or a guard")
        chosen = mask_of(self.values[instruction.guard])
        chosen = mask & (~chosen if instruction.statement.negated else chosen)
        if instruction.converges and chosen not in (0, mask):
            raise KernelError(Kind.ILLEGAL, "only some lanes run a warp-wide instruction")
        self.lanes = lanes_of(chosen)
        return chosen != 0

    def _read_in_flight(self, instruction: Instruction) -> None:
        name, time = max(self.in_flight[r] for r in instruction.reads if r in self.in_flight)
        if instruction.moves_to:
            self.in_flight |= dict.fromkeys(instruction.moves_to, (name, time))
        elif name == "wgmma":
            raise KernelError(Kind.RACE, "an accumulator is read before its wgmma is waited for")
        elif self.allows(Leniency.LOAD_BY_USE):
            self.settle(name, time)
        else:
            # The register is waited for, but that orders no access to memory.
            self.complete(name, time)

    def _follow(self, path: Path, signal: Signal) -> None:
        if rest := path.mask & ~self.lanes.mask:
            self.paths.append(Path(path.pc + 1, rest))
            path.mask = self.lanes.mask
        if isinstance(signal, Block):
            path.blocked = True
            signal.waiters.append((self, path))
        elif signal.target is not None:
            path.pc = signal.target
            self._branches += 1
        else:
            self.paths.remove(path)
            self.live &= ~path.mask
            if not self.live:
                self.cta.retire(self)
