"""Happens-before, by vector clocks.

An agent is a thread, or a source of asynchronous accesses such as a warp's wgmmas. A clock holds,
for each agent, the latest of its times that is known. It has a row for each kind of memory, since
some fences order only one, and two more for the part that has also passed a proxy fence. Clocks
are never changed in place, and end in a zero that stands for every later agent.
"""

from bisect import bisect_right
from enum import IntEnum
from functools import reduce

import numpy as np

from tests.ptxsim.lanes import ALL, lanes_of

Clock = np.ndarray
GLOBAL, SHARED, TENSOR, FENCED_GLOBAL, FENCED_SHARED = range(_ROWS := 5)
ORDERED = slice(GLOBAL, TENSOR + 1)
FENCED = {GLOBAL: FENCED_GLOBAL, SHARED: FENCED_SHARED}
NOTHING: Clock = np.zeros((_ROWS, 1), np.int32)


class Proxy(IntEnum):
    """How an agent reaches memory. `cp.async` is generic, but a leniency may single it out."""

    ASYNC = 0
    CP_ASYNC = 1
    GENERIC = 2


class Agents:
    """Hands out agent numbers. Agent 0 is the host, whose writes everyone knows."""

    def __init__(self) -> None:
        self.proxies = np.zeros(1, np.uint8)
        self._firsts, self._names = [0], ["the host"]

    def add(self, name: str, count: int, proxy: Proxy) -> int:
        first = len(self.proxies)
        self.proxies = np.append(self.proxies, np.full(count, proxy, np.uint8))
        self._firsts.append(first)
        self._names.append(name)
        return first

    def name(self, agent: int) -> str:
        index = bisect_right(self._firsts, agent) - 1
        return self._names[index].format(lane=agent - self._firsts[index])


def join(first: Clock, second: Clock) -> Clock:
    if first is second or second is NOTHING:
        return first
    if first is NOTHING:
        return second
    if first.shape == second.shape:
        return np.maximum(first, second)
    short, long = sorted((first, second), key=np.size)
    joined = long.copy()
    np.maximum(long[:, : short.shape[1]], short, out=joined[:, : short.shape[1]])
    return joined


def including(clock: Clock, agents: np.ndarray | int, time: np.ndarray | int) -> Clock:
    """The clock, once it also knows these agents, given in rising order, up to `time`."""
    last = agents if isinstance(agents, int) else agents[-1]
    grown = np.zeros((_ROWS, max(clock.shape[1], last + 2)), np.int32)
    grown[:, : clock.shape[1]] = clock
    grown[ORDERED, agents] = np.maximum(grown[ORDERED, agents], time)
    return grown


def only(clock: Clock, *rows: int) -> Clock:
    """The part of the clock that is in these rows."""
    part = np.zeros_like(clock)
    part[rows, :] = clock[rows, :]
    return part


def knows(clock: Clock, agent: int, time: int) -> bool:
    """Of an access to shared memory."""
    return agent < clock.shape[1] and clock[SHARED, agent] >= time


class LaneClocks:
    """A clock for each lane of a warp. Lanes that have the same share one view."""

    def __init__(self, start: Clock = NOTHING) -> None:
        self.views: list[tuple[int, Clock]] = [(ALL, start)]

    def known(self, mask: int) -> Clock:
        return reduce(join, (clock for lanes, clock in self.views if lanes & mask))

    def acquire(self, mask: int, news: Clock) -> None:
        learned = [(lanes & mask, join(clock, news)) for lanes, clock in self.views if lanes & mask]
        self.views = self._without(mask) + learned

    def replace(self, mask: int, clock: Clock) -> None:
        self.views = [*self._without(mask), (mask, clock)]

    def _without(self, mask: int) -> list[tuple[int, Clock]]:
        return [(lanes & ~mask, clock) for lanes, clock in self.views if lanes & ~mask]


class WarpClocks(LaneClocks):
    """What each lane of a warp knows."""

    def __init__(self, first_thread: int, start: Clock) -> None:
        super().__init__(start)
        self.first_thread, self.time = first_thread, 1

    def threads(self, mask: int) -> np.ndarray:
        return lanes_of(mask).ids + self.first_thread

    def release(self, mask: int) -> Clock:
        """All that these lanes know or have done."""
        self.time += 1
        return including(self.known(mask), self.threads(mask), self.time - 1)

    def synchronise(self, mask: int) -> None:
        """The lanes pool what they know."""
        self.replace(mask, self.release(mask))

    def fence_proxy(self, mask: int, spaces: list[int], writers: np.ndarray | None = None) -> None:
        """Covers what is known of `writers`, or of every agent."""
        fenced = []
        for lanes, clock in self.views:
            if lanes & mask:
                known = self.release(lanes & mask)
                # A fence does not order one lane after another.
                done = np.zeros_like(known)
                agents = np.s_[:] if writers is None else writers[writers < done.shape[1]]
                for space in spaces:
                    done[FENCED[space], agents] = known[space, agents]
                fenced.append((lanes & mask, join(clock, done)))
        self.views = self._without(mask) + fenced
