"""What every family's launches share: a call's tensors, their alignment and the stream."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from moe_gemm.formats.base import Matrix
from moe_gemm.formats.nvfp4 import InputScales
from moe_gemm.jit.spec import Kernel

VECTOR_BYTES = 16


class Padding(NamedTuple):
    """How an expert-major call lies: each expert has `capacity` rows, and uses the first few."""

    capacity: int
    like_tokens: int
    """The call is expected to be as much work as a routed one of so many tokens."""
    zero_unused: bool


class Call(NamedTuple):
    """One call's tensors, dense and aligned as the kernels need them. W4A4 also has scales.

    An `expert_map` replaces `expert_offset`. With `padding`, `ids` holds each expert's count.
    """

    x: Matrix
    ids: torch.Tensor
    weights: torch.Tensor | None
    """None stands for ones, and needs `padding`."""
    out: torch.Tensor
    scratch: torch.Tensor
    expert_offset: int
    scales: InputScales | None = None
    expert_map: torch.Tensor | None = None
    padding: Padding | None = None
    max_sms: int | None = None
    """The most SMs that persistent kernels may hold."""

    def local_ids(self) -> torch.Tensor:
        """`[T, k]`, worked out by torch. A route that adds nothing has one outside 0..L-1."""
        ids = self.ids.long()
        if self.padding is not None:
            experts = torch.arange(len(ids), device=ids.device)[:, None]
            return experts.where(used_rows(ids, self.padding.capacity), -1).view(-1, 1)
        if self.expert_map is None:
            return ids - self.expert_offset
        known = ids.clamp(0, len(self.expert_map) - 1)
        return self.expert_map[known].long().where(known == ids, -1)

    def sms(self, sm_count: int) -> int:
        """How many of a device's SMs the persistent kernels take."""
        return min(self.max_sms or sm_count, sm_count)

    def factors(self) -> torch.Tensor:
        """The routing weights, `[T, k]`."""
        if self.weights is None:
            return self.out.new_ones((len(self.out), 1), dtype=torch.float32)
        return self.weights

    def write(self, result: torch.Tensor) -> None:
        """Copies a result that torch worked out into the rows of `out` that are to be written."""
        if self.padding is not None and not self.padding.zero_unused:
            result = result.where(used_rows(self.ids, self.padding.capacity).view(-1, 1), self.out)
        self.out.copy_(result)


def used_rows(counts: torch.Tensor, capacity: int) -> torch.Tensor:
    """`[L, capacity]`: whether each row of an expert-major call is within its expert's count."""
    return torch.arange(capacity, device=counts.device) < counts[:, None]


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
