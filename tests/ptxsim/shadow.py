"""Remembers who touched each word of an allocation, and finds accesses that nothing orders."""

from collections.abc import Hashable
from enum import Enum
from typing import NamedTuple

import numpy as np

from tests.ptxsim.clocks import FENCED, Agents, Clock, Proxy
from tests.ptxsim.faults import KernelError, Kind

# A stamp packs an access's agent, PTX line and time into 64 bits.
_AGENT_SHIFT, _LINE_SHIFT = 41, 23
_TIME_MASK, _LINE_MASK = (1 << _LINE_SHIFT) - 1, (1 << _AGENT_SHIFT - _LINE_SHIFT) - 1
END_OF_TIME = _TIME_MASK


class Use(Enum):
    READ = "read"
    WRITE = "write"
    ATOMIC = "atomic write"
    POLL = "atomic read"
    LATE_READ = "unfinished read"
    """Of tensor memory. It may outlast a `FREE`, under `Leniency.LOAD_BY_USE`."""
    FREE = "deallocation"


_CONFLICTS = {
    Use.READ: (Use.WRITE, Use.ATOMIC, Use.FREE),
    Use.WRITE: tuple(Use),
    Use.ATOMIC: (Use.WRITE, Use.READ),
    Use.POLL: (Use.WRITE,),
    Use.LATE_READ: (Use.WRITE, Use.FREE),
    Use.FREE: (Use.WRITE, Use.READ),
}


class Access(NamedTuple):
    """Who is behind an access to some pieces of memory. Arrays have a row per piece."""

    agents: np.ndarray | int
    time: int
    line: int
    views: list[tuple[np.ndarray | None, Clock]]
    """What is known, for which pieces."""
    follows: np.ndarray | int
    """The agent whose earlier accesses come first by program order."""
    owner: Hashable
    """A later access by the same owner replaces this one in the history."""
    sees: Proxy = Proxy.GENERIC
    """Accesses through later proxies than this need a fence."""


class History:
    """A stamp per owner and granule. Beyond `depth` owners, they share rows."""

    def __init__(self, granules: int, depth: int) -> None:
        self.stamps = np.zeros((depth, granules), np.int64)
        self.rows: dict[Hashable, int] = {}

    def row(self, owner: Hashable) -> np.ndarray:
        return self.stamps[self.rows.setdefault(owner, len(self.rows) % len(self.stamps))]

    def pieces(self, granules_per_piece: int) -> np.ndarray:
        used = self.stamps[: len(self.rows)]
        return used.reshape(len(used), -1, granules_per_piece)


class Shadow:
    def __init__(self, name: str, size: int, agents: Agents, depth: int, space: int) -> None:
        """`space` is the row of a clock that orders this kind of memory."""
        self.name, self.size, self.agents = name, size, agents
        self.depth, self.space, self.fenced = depth, space, FENCED.get(space)
        self.granule = 4
        self.histories: dict[Use, History] = {}

    def touch(self, pieces: np.ndarray, width: int, access: Access, use: Use) -> None:
        """Checks and records an access to the bytes from `piece * width` on, for each piece."""
        if width < self.granule:
            for history in self.histories.values():
                history.stamps = history.stamps.repeat(self.granule // width, axis=1)
            self.granule = width
        per_piece = width // self.granule
        for earlier in _CONFLICTS[use]:
            if history := self.histories.get(earlier):
                stamps = history.pieces(per_piece).take(pieces, axis=1)
                if stamps.any():
                    self._check(stamps, pieces * width, access, use, earlier)
                    if use is Use.WRITE and earlier is not Use.WRITE:
                        history.pieces(per_piece)[:, pieces] = 0
        if use not in self.histories:
            depth = 1 if use is Use.WRITE else self.depth
            self.histories[use] = History(self.size // self.granule, depth)
        stamp = access.agents << _AGENT_SHIFT | (access.line << _LINE_SHIFT | access.time)
        self.histories[use].row(access.owner).reshape(-1, per_piece)[pieces] = stamp

    def _check(
        self, stamps: np.ndarray, offsets: np.ndarray, access: Access, use: Use, earlier: Use
    ) -> None:
        agents, times = stamps >> _AGENT_SHIFT, stamps & _TIME_MASK
        kind, problem = Kind.RACE, "is not ordered after"
        bad = (times > _known(access, agents, self.space)) & (agents != access.follows)
        # An earlier load needs the fence as a store does, since an arrival can overtake it.
        if access.sees is not Proxy.GENERIC and self.fenced is not None and not bad.any():
            kind, problem = Kind.PROXY_FENCE, "is in the async proxy, with no fence after"
            bad = self.agents.proxies[agents] > access.sees
            bad &= times > _known(access, agents, self.fenced)
        if bad.any():
            place = tuple(np.argwhere(bad)[0])
            stamp = int(stamps[place])
            raise KernelError(
                kind,
                f"this {use.value} of byte {offsets[place[1]] + place[2] * self.granule} of "
                f"{self.name} {problem} the {earlier.value} at line "
                f"{stamp >> _LINE_SHIFT & _LINE_MASK} by {self.agents.name(stamp >> _AGENT_SHIFT)}",
            )


def _known(access: Access, agents: np.ndarray, row: int) -> np.ndarray:
    if len(access.views) == 1:
        return access.views[0][1][row].take(agents, mode="clip")
    known = np.empty(agents.shape, np.int32)
    for chosen, clock in access.views:
        known[:, chosen] = clock[row].take(agents[:, chosen], mode="clip")
    return known
