"""What a kernel family provides: tactics for each op, and the launches that carry them out."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import torch
from typing_extensions import override

from autotune import Device, Tactic
from moe_gemm.backends.launch import Call, Launch, Step, run
from moe_gemm.formats.base import Matrix, QuantizedTensor
from moe_gemm.formats.packings.base import Packing
from moe_gemm.formats.storage import Weights
from moe_gemm.jit.spec import Kernel, KernelSpec, Toolchain
from moe_gemm.ops.linear import LinearProblem, Multiply
from moe_gemm.ops.moe import Problem
from moe_gemm.ops.route import RouteProblem

Route = Callable[..., tuple[torch.Tensor, torch.Tensor]]
"""Is called like `route_in_torch`."""


class GemmKernel(Protocol):
    """What the cost model needs to know of an FC1 or FC2 kernel."""

    @property
    def n_tile(self) -> int:
        """Weight rows per tile."""

    @property
    def token_tile(self) -> int:
        """The most rows in a tile."""


class GemmTactic(Tactic, Protocol):
    """A dataclass for one way to run `op`, which is `fc1` or `fc2`."""

    family: ClassVar[str]
    """The name of the family that launches it."""

    if TYPE_CHECKING:  # A real property would hide the dataclass's field.

        @property
        def n_tile(self) -> int | None:
            """Weight rows per tile, if the backend lets us choose them."""

    def rejection(self, problem: Problem, op: str) -> str | None:
        """Why the hardware or the shape rules it out, or None."""

    def estimate(self, problem: Problem, op: str, tokens: int, device: Device) -> float:
        """Microseconds by the cost model."""


class Tiling(Tactic, Protocol):
    """The layer's tactic: a dataclass of what FC1 and FC2 must agree on, their backend included."""

    family: ClassVar[str]
    """The name of the family that offers it."""

    @property
    def max_tokens(self) -> float:
        """The largest call that it can run."""
        return math.inf

    def tactics(self, problem: Problem, op: str) -> Sequence[GemmTactic]:
        """A GEMM's candidates under this tiling, eligible or not."""


class LinearTactic(Tactic, Protocol):
    """A dataclass for one way to run the dense product, with an `n_tile` that may be None."""

    def rejection(self, problem: LinearProblem, device: Device) -> str | None:
        """Why it cannot run, or None."""

    def estimate(self, problem: LinearProblem, tokens: int, sm_count: int) -> float:
        """Microseconds by the cost model."""

    def kernels(self, problem: LinearProblem) -> list[KernelSpec]:
        """The kernels that a call may launch."""

    def bind(self, problem: LinearProblem, kernels: Sequence[Kernel]) -> Multiply:
        """Makes the product from the kernels of `kernels()`, loaded."""


class RouteTactic(Tactic, Protocol):
    """One way to turn logits into ids and weights."""

    def rejection(self, problem: RouteProblem) -> str | None:
        """Why it cannot run, or None."""

    def kernels(self, problem: RouteProblem) -> list[KernelSpec]:
        """The kernels that a call launches."""

    def bind(self, kernels: Sequence[Kernel]) -> Route:
        """Makes the function from the kernels of `kernels()`, loaded."""


class Launcher(ABC):
    """A layer's weights with one FC1 and one FC2 tactic."""

    reads_maps: ClassVar[bool] = False
    """Whether `launch` takes a call's expert map and padding."""
    rounds_inputs: ClassVar[bool] = True
    """Whether it quantises activations where the precision says so. If not, it is more exact."""

    def takes(self, call: Call) -> bool:
        """Whether it runs a call as it is. If not, torch first applies its map or its padding."""
        return self.reads_maps or (call.expert_map is None and call.padding is None)

    @abstractmethod
    def launch(self, call: Call, device_index: int) -> None:
        """Runs the layer on the current stream."""

    def launches(self, call: Call) -> list[Launch]:
        """The same, as data for `launch.run`; none if the parts cannot be timed alone."""
        return []

    def accept(self, x: QuantizedTensor) -> Matrix:
        """A quantised x, in the form that `launch` takes."""
        return x.dequantize().bfloat16()

    def read_hidden(self, call: Call, routes: torch.Tensor) -> torch.Tensor | None:
        """FC1's quantised output for some local routes of a call that has run, if it is kept.

        It comes without the calibrated global scale, where there is one.
        """
        return None


class KernelLauncher(Launcher):
    """One whose call is a list of kernel launches."""

    @abstractmethod
    def _steps(self, call: Call, device_index: int) -> list[Step]: ...

    @override
    def launch(self, call: Call, device_index: int) -> None:
        run(self._steps(call, device_index), device_index)

    @override
    def launches(self, call: Call) -> list[Launch]:
        return [Launch(*step) for step in self._steps(call, call.out.device.index)]


class Family(ABC):
    """One way to write the kernels, with the devices and formats that it serves.

    `backends.registry` lists the families. A device's *home* family is the first that serves a
    layer there. The first that can run the layer decides how the weights are packed, and the
    others compete if they read that packing.
    """

    name: str
    backend: str
    """What users, and tables, call it. Families for different architectures may share one."""
    other_backends: tuple[str, ...] = ()
    """Further values of a layer's `backend` that ask for it."""
    is_automatic: bool = True
    """Whether `auto` considers it. If not, only a layer that asks for it has its tilings."""
    build: str
    """Stamps the rows that are tuned at its home. Raise it when another tactic may now win."""
    packings: Mapping[tuple[str, str], Packing[Any]]
    """By weight format and precision, for all that it takes."""
    toolchain: Toolchain | None = None
    """What compiles its kernels, if it has any."""
    search_within: float = 1.2
    """Tilings whose estimate is further than this from the best are not timed."""
    linear_search: int = 0
    """How many of its tactics for the dense product are timed."""

    @abstractmethod
    def runs_on(self, arch: str) -> bool:
        """Whether it has kernels for an architecture."""

    def answers_to(self, backend: str) -> bool:
        """Whether a layer that is built with this `backend` may run it."""
        return backend in (self.backend, *self.other_backends, *["auto"] * self.is_automatic)

    def serves(self, arch: str, problem: Problem) -> bool:
        """Whether it has kernels for a layer's format and precision there."""
        return self.runs_on(arch) and (problem.weights, problem.precision) in self.packings

    def is_made_for(self, arch: str, precision: str) -> bool:
        """Whether the hardware multiplies a precision's quantised activations as they are."""
        return False

    @abstractmethod
    def rejection(self, device: Device, problem: Problem) -> str | None:
        """Why it cannot run the layer at all, or None."""

    @abstractmethod
    def tilings(self, device: Device, problem: Problem) -> Sequence[Tiling]:
        """Its candidates for the layer, eligible or not."""

    @abstractmethod
    def kernels(self, problem: Problem, fc1: Any, fc2: Any) -> list[KernelSpec]:
        """The kernels that a call with two of its tactics may launch."""

    @abstractmethod
    def launcher(
        self,
        problem: Problem,
        weights: Weights,
        tactics: tuple[Any, Any],
        kernels: Sequence[Kernel],
        sm_count: int,
    ) -> Launcher:
        """Binds two of its tactics to the kernels of `kernels()`, loaded."""

    def scratch_bytes(self, arch: str, problem: Problem, tokens: int) -> int:
        """The most that a call needs, whatever its routing and tactics."""
        return 0

    def linear_tactics(self, device: Device) -> Sequence[LinearTactic]:
        """Its candidates for the dense product, eligible or not."""
        return ()

    def route_tactic(self) -> RouteTactic | None:
        """Its way to route, if it has one."""
        return None
