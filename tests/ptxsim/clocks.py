"""Happens-before, by vector clocks.

An agent is a thread, or a source of asynchronous accesses such as a warp's wgmmas. A clock holds,
for each agent, the latest of its times that is known. Two more rows hold the part of that which
has also passed a proxy fence. Clocks are never changed in place, and end in a zero that stands
for every later agent.
"""

from bisect import bisect_right
from enum import IntEnum
from functools import reduce

import numpy as np

from tests.ptxsim.lanes import ALL, lanes_of

Clock = np.ndarray
ORDERED, FENCED_SHARED, FENCED_GLOBAL = range(3)
NOTHING: Clock = np.zeros((3, 1), np.int32)


class Proxy(IntEnum):
    """How an agent reaches memory. `cp.async` is generic, but tcgen05 sees it with no fence."""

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
    grown = np.zeros((3, max(clock.shape[1], last + 2)), np.int32)
    grown[:, : clock.shape[1]] = clock
    grown[ORDERED, agents] = np.maximum(grown[ORDERED, agents], time)
    return grown


def knows(clock: Clock, agent: int, time: int) -> bool:
    return agent < clock.shape[1] and clock[ORDERED, agent] >= time


class WarpClocks:
    """What each lane of a warp knows. Lanes that know the same share one view."""

    def __init__(self, first_thread: int, start: Clock) -> None:
        self.first_thread, self.time = first_thread, 1
        self.views: list[tuple[int, Clock]] = [(ALL, start)]

    def threads(self, mask: int) -> np.ndarray:
        return lanes_of(mask).ids + self.first_thread

    def release(self, mask: int) -> Clock:
        """All that these lanes know or have done."""
        known = reduce(join, (clock for lanes, clock in self.views if lanes & mask))
        self.time += 1
        return including(known, self.threads(mask), self.time - 1)

    def acquire(self, mask: int, news: Clock) -> None:
        learned = [(lanes & mask, join(clock, news)) for lanes, clock in self.views if lanes & mask]
        self.views = self._without(mask) + learned

    def synchronise(self, mask: int) -> None:
        """The lanes pool what they know."""
        self.views = [*self._without(mask), (mask, self.release(mask))]

    def fence_proxy(self, mask: int, rows: list[int]) -> None:
        fenced = []
        for lanes, clock in self.views:
            if lanes & mask:
                done = self.release(lanes & mask)
                done[rows] = done[ORDERED]
                # A fence does not order one lane after another.
                done[ORDERED] = 0
                fenced.append((lanes & mask, join(clock, done)))
        self.views = self._without(mask) + fenced

    def _without(self, mask: int) -> list[tuple[int, Clock]]:
        return [(lanes & ~mask, clock) for lanes, clock in self.views if lanes & ~mask]
