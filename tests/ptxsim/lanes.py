"""Sets of lanes, and the taint that marks a register's uninitialised bytes.

A taint is an integer in which bit `32 * byte + lane` stands for that byte of that lane's value.
It is 0 for a clean register, so the common case costs almost nothing.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

WARP = 32
ALL = (1 << WARP) - 1
LANE_IDS = np.arange(WARP)
PLANES = [sum(1 << WARP * byte for byte in range(max(size, 1))) for size in range(9)]
"""By register size: times a lane mask, the taint of every byte of those lanes."""


class Lanes(NamedTuple):
    mask: int
    flags: np.ndarray
    ids: np.ndarray
    taint: int
    """Every byte of these lanes."""


@lru_cache(maxsize=4096)
def lanes_of(mask: int) -> Lanes:
    flags = (mask >> LANE_IDS & 1).astype(bool)
    return Lanes(mask, flags, np.flatnonzero(flags), mask * PLANES[8])


def mask_of(flags: np.ndarray) -> int:
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


def tainted_lanes(taint: int) -> int:
    """The lanes in which any byte is tainted."""
    taint |= taint >> 4 * WARP
    taint |= taint >> 2 * WARP
    return (taint | taint >> WARP) & ALL


def taint_of(flags: np.ndarray) -> int:
    """From a flag per lane and byte."""
    return mask_of(flags.T.ravel())


def flags_of(taint: int, size: int) -> np.ndarray:
    """A flag per lane and byte, for the low `size` bytes."""
    packed = np.frombuffer(taint.to_bytes(WARP, "little"), np.uint8, 4 * size)
    return np.unpackbits(packed, bitorder="little").reshape(size, WARP).T.astype(bool, order="C")
