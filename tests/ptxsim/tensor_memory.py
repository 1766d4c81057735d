"""A CTA's tensor memory: 128 lanes of 512 words. An address is `lane << 16 | column`."""

from functools import cached_property

import numpy as np

from tests.ptxsim.clocks import TENSOR, Agents
from tests.ptxsim.faults import KernelError, Kind, require
from tests.ptxsim.memory import POISON, Bytes, Region
from tests.ptxsim.shadow import Access, Shadow, Use

LANES, COLUMNS, WORD = 128, 512, 4
_READERS = 16


class TensorMemory:
    def __init__(self, owner: str, agents: Agents) -> None:
        self.name, self._agents = f"the tensor memory of {owner}", agents
        self.allocations: dict[int, int] = {}
        self.may_allocate = True
        self._last_count = COLUMNS
        self._last_mmas: list[tuple[int, int] | None] = [None] * COLUMNS

    @cached_property
    def region(self) -> Region:
        size = LANES * COLUMNS * WORD
        region = Region(self.name, size, Shadow(self.name, size, self._agents, _READERS, TENSOR))
        region.off_limits = np.ones(size, bool)
        return region

    def allocate(self, count: int) -> int:
        require(self.may_allocate, Kind.ILLEGAL, "an allocation after the permit was given up")
        legal = count in (32, 64, 128, 256, 512) and count <= self._last_count
        require(legal, Kind.ILLEGAL, f"an allocation of {count} columns")
        for first in range(0, COLUMNS, count):
            if self._columns(first, count).all():
                self._columns(first, count)[:] = False
                self.allocations[first] = self._last_count = count
                return first
        raise KernelError(Kind.DEADLOCK, f"{self.name} has no {count} free columns")

    def free(self, address: int, count: int, access: Access) -> None:
        known = self.allocations.pop(address, None) == count
        require(known, Kind.ILLEGAL, f"{count} columns at {address:#x} are not an allocation")
        poison = np.full((LANES, count * WORD), POISON, np.uint8)
        self.write(address, (poison, np.ones(poison.shape, bool)), access, Use.FREE)
        self._columns(address, count)[:] = True

    def check_unused(self, address: int, count: int, access: Access) -> None:
        """For the other CTA of a pair, which may free these columns whenever this one does."""
        offsets, width = self._pieces(address, LANES, count)
        self.region.shadow.touch(offsets // width, width, access, Use.FREE)

    def continues_sum(self, address: int, columns: int) -> bool:
        """Whether the last MMA into these columns had the same accumulator and shape."""
        span = slice(address, address + columns)
        same = all(last == (address, columns) for last in self._last_mmas[span])
        self._last_mmas[span] = [(address, columns)] * columns
        return same

    def require_free(self) -> None:
        require(not self.allocations, Kind.ILLEGAL, f"{self.name} is still allocated at exit")

    def read(
        self, address: int, lanes: int, columns: int, access: Access, use: Use = Use.READ
    ) -> Bytes:
        """A row of bytes per lane."""
        data, garbage = self.region.read(*self._pieces(address, lanes, columns), access, use)
        return data.reshape(lanes, -1), None if garbage is None else garbage.reshape(lanes, -1)

    def write(self, address: int, values: Bytes, access: Access, use: Use = Use.WRITE) -> None:
        data, garbage = values
        offsets, width = self._pieces(address, len(data), data.shape[1] // WORD)
        garbage = None if garbage is None else garbage.reshape(-1, width)
        self.region.write(offsets, (data.reshape(-1, width), garbage), access, use)

    def _columns(self, first: int, count: int) -> np.ndarray:
        return self.region.off_limits.reshape(LANES, COLUMNS, WORD)[:, first : first + count]

    def _pieces(self, address: int, lanes: int, columns: int) -> tuple[np.ndarray, int]:
        lane, column = divmod(address, 1 << 16)
        inside = lane + lanes <= LANES and column + columns <= COLUMNS
        require(inside, Kind.OUT_OF_BOUNDS, f"{lanes} x {columns} at {address:#x} of {self.name}")
        step = 1 if (column | columns) % 4 else 4
        words = np.arange(lane, lane + lanes)[:, None] * COLUMNS + np.arange(0, columns, step)
        return (words.ravel() + column) * WORD, step * WORD
