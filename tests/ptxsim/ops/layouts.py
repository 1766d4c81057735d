"""Where matrix descriptors and tensor maps put their 16-byte pieces."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tests.ptxsim.faults import KernelError, Kind, require
from tests.ptxsim.launch import TensorMap
from tests.ptxsim.memory import PIECE, SHARED_START

_FIELD = (1 << 14) - 1
_KNOWN_BITS = _FIELD | _FIELD << 16 | _FIELD << 32 | 3 << 62
_SWIZZLES = (0, 128, 64, 32)
WGMMA_BITS, TCGEN05_BITS = 0, 1 << 46
"""What all other bits of a descriptor must be."""


def swizzled(addresses: np.ndarray, span: int) -> np.ndarray:
    """The pattern follows the address itself, not the offset in a tile."""
    return addresses ^ (addresses >> 3 & span - PIECE) if span else addresses


class MatrixDescriptor(NamedTuple):
    start: int
    leading: int
    stride: int
    swizzle: int

    @property
    def mode(self) -> str:
        return f"swizzle {self.swizzle}, stride {self.stride}, leading offset {self.leading}"

    @staticmethod
    def decode(bits: int, fixed_bits: int) -> "MatrixDescriptor":
        if unknown := bits & ~_KNOWN_BITS ^ fixed_bits:
            raise KernelError(Kind.UNSUPPORTED, f"bits {unknown:#x} of the descriptor {bits:#x}")
        start, leading, stride = ((bits >> shift & _FIELD) * PIECE for shift in (0, 16, 32))
        return MatrixDescriptor(start, leading, stride, _SWIZZLES[bits >> 62])


@lru_cache(maxsize=4096)
def k_major(matrix: MatrixDescriptor, rows: int, pieces: int) -> np.ndarray:
    """Offsets in shared memory, row after row."""
    group, row = np.divmod(np.arange(rows)[:, None], 8)
    along_k = np.arange(pieces) * (PIECE if matrix.swizzle else matrix.leading)
    addresses = matrix.start + group * matrix.stride + row * (matrix.swizzle or PIECE) + along_k
    return swizzled(addresses.ravel(), matrix.swizzle) - SHARED_START


@lru_cache(maxsize=4096)
def mn_major(matrix: MatrixDescriptor, depth: int, pieces: int) -> np.ndarray:
    """Offsets in shared memory, for one K after another."""
    require(not matrix.swizzle, Kind.UNSUPPORTED, "a swizzled matrix that is not K-major")
    group, k = np.divmod(np.arange(depth)[:, None], 8)
    addresses = (
        matrix.start + group * matrix.leading + k * PIECE + np.arange(pieces) * matrix.stride
    )
    return addresses.ravel() - SHARED_START


def box_addresses(tensor: TensorMap, corner: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Global addresses of a box's pieces in order, and which of them are inside the tensor."""
    require(len(corner) == len(tensor.box), Kind.ILLEGAL, f"{len(corner)} coordinates: {tensor}")
    per_piece = 8 * PIECE // tensor.element_bits
    require(corner[0] % per_piece == 0, Kind.MISALIGNED, f"a box at element {corner[0]} of a row")
    index = corner[0] + np.arange(0, tensor.box[0], per_piece)
    addresses = tensor.address + index // per_piece * PIECE
    inside = (index >= 0) & (index < tensor.sizes[0])
    outer = zip(corner[1:], tensor.box[1:], tensor.sizes[1:], tensor.strides, strict=True)
    for first, count, size, stride in outer:
        index = first + np.arange(count)[:, None]
        addresses = (addresses + index * stride).ravel()
        inside = (inside & (index >= 0) & (index < size)).ravel()
    return addresses, inside
