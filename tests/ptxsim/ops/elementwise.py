"""Instructions in which each lane computes one result, and how taint passes through them."""

from collections.abc import Callable, Sequence

import numpy as np

from tests.ptxsim.decoder import Action, Decoder
from tests.ptxsim.lanes import PLANES, flags_of, taint_of, tainted_lanes
from tests.ptxsim.warp import Warp

Function = Callable[..., np.ndarray]
TaintRule = Callable[[list[np.ndarray], list[int]], int]
"""From the sources' values and taints to the result's taint."""


def elementwise(
    decoder: Decoder, types: Sequence[str], function: Function, rule: TaintRule | None = None
) -> Action:
    """`function` takes and returns bit patterns. By default any taint spoils the whole result."""
    result, *operands = decoder.operands(len(types) + 1)
    target = decoder.target(result)
    sources = [decoder.source(name, kind) for name, kind in zip(operands, types, strict=True)]
    planes = PLANES[decoder.size(target)]

    def run(warp: Warp) -> None:
        values, taints, taint = warp.values, warp.taints, 0
        inputs = []
        for source in sources:
            inputs.append(values[source])
            taint |= taints[source]
        if not taint & warp.lanes.taint:
            taint = 0
        elif rule:
            taint = rule(inputs, [taints[source] for source in sources])
        else:
            taint = tainted_lanes(taint) * planes
        warp.write(target, function(*inputs), taint)

    return run


def bytewise(_: list[np.ndarray], taints: list[int]) -> int:
    """Each byte of the result depends on the same byte of the sources."""
    result = 0
    for taint in taints:
        result |= taint
    return result


def taint_bits(taint: int, like: np.ndarray) -> np.ndarray:
    """Values with all bits set in the tainted bytes."""
    return (flags_of(taint, like.itemsize) * np.uint8(0xFF)).view(like.dtype).ravel()


def nonzero_bytes(values: np.ndarray) -> int:
    """As a taint."""
    return taint_of(np.ascontiguousarray(values).view(np.uint8).reshape(len(values), -1) != 0)


def moved_by(function: Function, data_count: int) -> TaintRule:
    """For a function that only moves the bits of its first sources, as the rest direct."""

    def rule(values: list[np.ndarray], taints: list[int]) -> int:
        marks = [taint_bits(t, v) for t, v in zip(taints[:data_count], values, strict=False)]
        moved = function(*marks, *values[data_count:])
        undirected = tainted_lanes(bytewise(values, taints[data_count:]))
        return nonzero_bytes(moved) | undirected * PLANES[moved.itemsize]

    return rule
