"""The K loop of the math warps, whatever they multiply.

A warp has its own weight rows and all of the tile's tokens. `mma.sync` takes both from registers,
so each fragment of tokens is read once and used for all of the warp's units.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from moe_gemm.backends.cutedsl.kernels.ring import PipelineState, Ring
from moe_gemm.backends.sm120.kernels.spec import WarpSpec
from moe_gemm.formats.geometry import ROW_GROUP

Item = TypeVar("Item")
Loaded = TypeVar("Loaded")


def read_ahead(load: Callable[[Item], Loaded], items: Sequence[Item]) -> Iterator[Loaded]:
    """Yields what is loaded for each item, once the loads for the next have been started."""
    loaded = load(items[0])
    for item in items[1:]:
        current, loaded = loaded, load(item)
        yield current
    yield loaded


def group_pairs(acc: cute.Tensor) -> list[range]:
    """The row groups, two at a time, so that an MMA seldom waits for the one before it."""
    groups = range(acc.shape[0] // 4)
    return [groups[first : first + 2] for first in groups[::2]]


def sums_of(acc: cute.Tensor, group: int, unit: int) -> list[Float32]:
    """One MMA's accumulators."""
    return [acc[4 * group + index, unit] for index in range(4)]


def set_sums(acc: cute.Tensor, group: int, unit: int, sums: Sequence[Float32]) -> None:
    """The reverse of `sums_of`."""
    for index, value in enumerate(sums):
        acc[4 * group + index, unit] = value


@cute.jit
def sum_over_k(
    spec: Constexpr[WarpSpec],
    multiply_stage: Constexpr[Callable[[PipelineState, cute.Tensor], None]],
    stages: Ring,
    state: PipelineState,
    k_chunks: Int32,
    width: Constexpr[int],
) -> tuple[cute.Tensor, PipelineState]:
    """Returns the sums for `width` tokens, in the order that the shared epilogues take."""
    acc = cute.make_rmem_tensor((4 * width // ROW_GROUP, spec.warp_units), Float32)
    acc.fill(0.0)
    for _ in cutlass.range(0, k_chunks, spec.stage_chunks, unroll=1):
        stages.full.wait(state)
        multiply_stage(state, acc)
        stages.empty.arrive_for_warp(state)
        state = stages.after(state)
    return acc, state
