"""A launch, described in Python. The checker sees nothing of the generated host code."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from tests.ptxsim.faults import KernelError, Kind, require


@dataclass(frozen=True)
class TensorMap:
    """A tiled tensor map. Sizes count elements, innermost first; strides are in bytes."""

    address: int
    element_bits: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    """Of all dimensions but the first."""
    box: tuple[int, ...]
    swizzle: int = 0
    """In bytes: 32, 64, 128, or 0 for none."""

    def __post_init__(self) -> None:
        rank, row_bits = len(self.sizes), self.box[0] * self.element_bits
        require(len(self.box) == len(self.strides) + 1 == rank <= 5, Kind.ILLEGAL, f"ranks: {self}")
        require(all(0 < size <= 256 for size in self.box), Kind.ILLEGAL, f"box: {self}")
        aligned = not any(value % 16 for value in (self.address, *self.strides))
        require(aligned and row_bits % 128 == 0, Kind.MISALIGNED, f"not whole 16 bytes: {self}")
        whole_rows = self.sizes[0] * self.element_bits % 128 == 0
        require(whole_rows, Kind.UNSUPPORTED, f"rows that end within 16 bytes: {self}")
        spans_box = self.swizzle in (32, 64, 128) and row_bits == 8 * self.swizzle
        require(not self.swizzle or spans_box, Kind.UNSUPPORTED, f"swizzle: {self}")


Argument = int | float | bytes | TensorMap | None
"""Bytes that an argument leaves out, such as all those of None, are uninitialised."""


@dataclass(frozen=True)
class KernelLaunch:
    name: str
    ptx: str
    arguments: Sequence[Argument]
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int = 0
    cluster: tuple[int, int, int] = (1, 1, 1)
    programmatic: bool = False
    """Whether it may start before the launch ahead of it has ended."""


def argument_bytes(argument: Argument, size: int) -> bytes:
    if isinstance(argument, float):
        return struct.pack("<f" if size == 4 else "<d", argument)
    if isinstance(argument, int):
        if not -(1 << 8 * size - 1) <= argument < 1 << 8 * size:
            raise KernelError(Kind.ILLEGAL, f"{argument} does not fit a parameter of {size} bytes")
        return argument.to_bytes(size, "little", signed=argument < 0)
    data = argument if isinstance(argument, bytes) else b""
    require(len(data) <= size, Kind.ILLEGAL, f"{len(data)} bytes for a parameter of {size}")
    return data
