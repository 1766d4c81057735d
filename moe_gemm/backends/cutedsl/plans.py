"""A call's launches are built once, by name. A warm call only fills in its tensors' addresses."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from enum import IntEnum
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from typing_extensions import override

from moe_gemm.backends.base import KernelLauncher
from moe_gemm.backends.launch import Call, Step
from moe_gemm.formats.base import parts_of
from moe_gemm.jit.spec import Kernel

KEPT_PLANS = 64


class Slot(IntEnum):
    """A placeholder for an address that changes from call to call. It takes no arithmetic."""

    IDS = 0
    OUT = 1
    ROUTE_WEIGHTS = 2
    X = 3
    X_SCALES = 4
    X_GLOBAL_SCALE = 5


class PlannedLaunch(NamedTuple):
    """A kernel with its spec's named tuples of arguments, in which any value may be a `Slot`."""

    op: str
    kernel: Kernel
    arguments: Sequence[Sequence[Any]]
    ctas: int


class Plan:
    """The launches of all calls that differ only in their `Slot`s."""

    def __init__(self, launches: Sequence[PlannedLaunch]) -> None:
        self._values = tuple(v for launch in launches for group in launch.arguments for v in group)
        count = len(self._values)
        sources = iter([count + v if type(v) is Slot else i for i, v in enumerate(self._values)])
        self._launches = [
            (op, kernel, [itemgetter(*(next(sources) for _ in group)) for group in groups], ctas)
            for op, kernel, groups, ctas in launches
        ]
        self._last: tuple[tuple[int, ...], list[Step]] = (), []

    def steps(self, addresses: tuple[int, ...]) -> list[Step]:
        """Fills in the addresses, which are in the order of `Slot`."""
        last_addresses, steps = self._last
        # Step after step, torch's allocator gives a layer the same addresses.
        if addresses == last_addresses:
            return steps
        values, steps = self._values + addresses, []
        # Plain loops, since each comprehension would cost a function call under Python 3.11.
        for op, kernel, pickers, ctas in self._launches:
            arguments = []
            for pick in pickers:
                arguments.append(pick(values))
            steps.append((op, kernel, (*arguments, ctas)))
        self._last = addresses, steps
        return steps


class PlanningLauncher(KernelLauncher):
    """Keeps its recent plans, since torch's allocator keeps handing out the same scratch."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, Plan] = {}

    @abstractmethod
    def _plan(self, call: Call) -> list[PlannedLaunch]:
        """The launches of a call. They may depend only on what `_steps` puts in its key."""

    @override
    def _steps(self, call: Call, device_index: int) -> list[Step]:
        x, ids, weights, out, scratch, offset, scales, expert_map, padding, max_sms = call
        addresses = ids.data_ptr(), out.data_ptr(), 0 if weights is None else weights.data_ptr()
        x_layout: Hashable
        if isinstance(x, torch.Tensor):
            x_layout, x_addresses = x.stride(), [x.data_ptr()]
        else:
            x_layout = tuple((part.shape, part.stride()) for part in parts_of(x))
            x_addresses = [part.data_ptr() for part in parts_of(x)]
        key = (
            out.shape[0],
            x_layout,
            ids.itemsize,
            weights is None,
            scratch.data_ptr(),
            offset,
            scales and scales.values.data_ptr(),
            None if expert_map is None else (expert_map.data_ptr(), expert_map.shape),
            padding,
            max_sms,
        )
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= KEPT_PLANS:
                self._plans.clear()
            plan = self._plans[key] = Plan(self._plan(call))
        return plan.steps((*addresses, *x_addresses))
