"""What every family's launches share: a call's tensors, their alignment and the stream."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from moe_gemm.formats.base import Matrix
from moe_gemm.formats.nvfp4 import InputScales
from moe_gemm.jit.spec import Kernel

VECTOR_BYTES = 16


class Call(NamedTuple):
    """One call's tensors, dense and aligned as the kernels need them. W4A4 also has scales."""

    x: Matrix
    ids: torch.Tensor
    weights: torch.Tensor
    out: torch.Tensor
    scratch: torch.Tensor
    expert_offset: int
    scales: InputScales | None = None


class Launch(NamedTuple):
    """A kernel and all its arguments but the stream, in the order of its spec's named tuples."""

    op: str
    kernel: Kernel
    arguments: tuple[Any, ...]


Step = tuple[str, Kernel, tuple[Any, ...]]
"""A `Launch` as a plain tuple. Making named ones would cost 5 us a call."""


def has_aligned_rows(tensor: torch.Tensor) -> bool:
    """Whether the kernels can read a matrix of 16-bit values as it is."""
    pitch, step = tensor.stride()
    return step == 1 and pitch < 1 << 30 and (tensor.data_ptr() | 2 * pitch) % VECTOR_BYTES == 0


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is contiguous, and aligned for the kernels' widest accesses."""
    return tensor.is_contiguous() and tensor.data_ptr() % VECTOR_BYTES == 0


def dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike `contiguous`, it also mends the alignment."""
    return tensor.new_empty(tensor.shape).copy_(tensor)


def current_stream(device_index: int) -> int:
    """The public call builds a Stream object, which costs about as much as a launch."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def run(launches: Sequence[Step], device_index: int) -> None:
    """Launches on the current stream."""
    stream = current_stream(device_index)
    for _, kernel, arguments in launches:
        kernel(*arguments, stream)
