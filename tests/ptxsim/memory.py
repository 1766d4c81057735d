"""Allocations of global, shared and tensor memory. Every access is a set of aligned pieces."""

from typing import Any

import numpy as np

from tests.ptxsim.clocks import GLOBAL, Agents, Clock
from tests.ptxsim.faults import KernelError, Kind, require
from tests.ptxsim.shadow import Access, Shadow, Use

POISON = 0xFF
PIECE = 16
"""The widest access, and the unit of bulk copies."""

# Global allocations lie far apart, so that a stray address still names the one it came from.
_ALLOCATION_SHIFT = 36
_FIRST_BYTE = 1 << _ALLOCATION_SHIFT - 1
_GLOBAL_READERS = 8
SHARED_WINDOW = 1 << 56
PARAMETER_WINDOW = 2 << 56
PARAMETER_STRIDE = 1 << 16
SHARED_START = 1024
RANK_SHIFT = 24
"""A shared address holds its CTA's rank in the cluster from this bit up."""

Bytes = tuple[np.ndarray, np.ndarray | None]
"""A row of bytes per piece, and flags for the uninitialised ones if there are any."""


def padded(size: int) -> int:
    return -(-size // PIECE) * PIECE


class Region:
    """One allocation. With no shadow it is read-only."""

    def __init__(self, name: str, size: int, shadow: Shadow | None) -> None:
        self.name, self.size, self.shadow = name, size, shadow
        self.data = np.full(padded(size), POISON, np.uint8)
        self.garbage = np.ones(padded(size), bool)
        self.off_limits: np.ndarray | None = None
        """Bytes that hold an mbarrier, or tensor memory that is not allocated."""
        self.is_output = False
        self.writes = 0
        self.released: dict[int, Clock] = {}
        """What an acquiring load learns, by offset."""
        self.waiters: list[Any] = []

    def read(self, offsets: np.ndarray, width: int, access: Access, use: Use = Use.READ) -> Bytes:
        pieces = self._pieces(offsets, width)
        if self.shadow:
            self.shadow.touch(pieces, width, access, use)
        garbage = self.garbage.reshape(-1, width).take(pieces, axis=0)
        return self.data.reshape(-1, width).take(pieces, axis=0), garbage if garbage.any() else None

    def write(
        self, offsets: np.ndarray, values: Bytes, access: Access, use: Use = Use.WRITE
    ) -> None:
        data, garbage = values
        width = data.shape[1]
        pieces = self._pieces(offsets, width)
        if self.shadow is None:
            raise KernelError(Kind.ILLEGAL, f"a write to the input {self.name}")
        self.shadow.touch(pieces, width, access, use)
        if self.is_output and garbage is not None and garbage.any():
            offset = offsets[garbage.any(axis=1)][0]
            raise KernelError(Kind.UNINITIALISED, f"garbage reaches byte {offset} of {self.name}")
        rows = self.data.reshape(-1, width)
        rows[pieces] = data
        if len(pieces) > 1 and (rows.take(pieces, axis=0) != data).any():
            raise KernelError(Kind.RACE, f"lanes write different values to a place in {self.name}")
        self.garbage.reshape(-1, width)[pieces] = False if garbage is None else garbage
        self.writes += 1
        if self.released and use is Use.WRITE:
            self.released = {k: v for k, v in self.released.items() if k // width not in pieces}

    def _pieces(self, offsets: np.ndarray, width: int) -> np.ndarray:
        low, high = offsets.min(), offsets.max()
        if low < 0 or high + width > self.size:
            offset = low if low < 0 else high
            raise KernelError(
                Kind.OUT_OF_BOUNDS,
                f"{width} bytes at {offset} of {self.name}, which has {self.size}",
            )
        if np.bitwise_or.reduce(offsets) % width:
            offset = offsets[offsets % width != 0][0]
            raise KernelError(Kind.MISALIGNED, f"{width} bytes at {offset} of {self.name}")
        pieces = offsets // width
        if self.off_limits is not None:
            barred = self.off_limits.reshape(-1, width).take(pieces, axis=0)
            if barred.any():
                raise KernelError(
                    Kind.OUT_OF_BOUNDS,
                    f"byte {offsets[barred.any(axis=1)][0]} of {self.name} is not there for data",
                )
        return pieces


class GlobalMemory:
    """The device's memory, as the host sees it. Allocations are named by their address."""

    def __init__(self, agents: Agents) -> None:
        self._agents = agents
        self._regions: list[Region] = []

    def input(self, name: str, contents: np.ndarray) -> int:
        """Kernels may only read it."""
        return self._add(Region(name, contents.nbytes, None), contents)

    def scratch(self, name: str, size: int, contents: np.ndarray | None = None) -> int:
        """Poisoned, unless it has `contents`."""
        shadow = Shadow(name, padded(size), self._agents, _GLOBAL_READERS, GLOBAL)
        return self._add(Region(name, size, shadow), contents)

    def output(self, name: str, size: int, contents: np.ndarray | None = None) -> int:
        """Scratch to which no garbage may be written."""
        address = self.scratch(name, size, contents)
        self._regions[-1].is_output = True
        return address

    def result(self, address: int, wanted: np.ndarray | slice = np.s_[:]) -> np.ndarray:
        """An allocation's `wanted` bytes, all of which must have been written."""
        region, _ = self.locate(np.array([address]))
        unwritten = region.garbage[: region.size][wanted].sum()
        require(not unwritten, Kind.UNINITIALISED, f"{unwritten} bytes of {region.name} at the end")
        return region.data[: region.size][wanted].copy()

    def contents(self, address: int) -> np.ndarray:
        """All of an allocation's bytes, garbage included."""
        region, _ = self.locate(np.array([address]))
        return region.data[: region.size].copy()

    def locate(self, addresses: np.ndarray) -> tuple[Region, np.ndarray]:
        """The allocation of the first address, and the offsets of all of them in it."""
        number = int(addresses[0]) >> _ALLOCATION_SHIFT
        if not 1 <= number <= len(self._regions):
            raise KernelError(Kind.OUT_OF_BOUNDS, f"{int(addresses[0]):#x} is in no allocation")
        return self._regions[number - 1], addresses - ((number << _ALLOCATION_SHIFT) + _FIRST_BYTE)

    def _add(self, region: Region, contents: np.ndarray | None) -> int:
        if contents is not None:
            region.data[: region.size] = np.frombuffer(contents.tobytes(), np.uint8)
            region.garbage[:] = False
        self._regions.append(region)
        return (len(self._regions) << _ALLOCATION_SHIFT) + _FIRST_BYTE
