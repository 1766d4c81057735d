"""The activations between FC1 and FC2."""

import math
import numbers
from abc import ABC, abstractmethod
from ast import literal_eval
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from typing_extensions import override

from moe_gemm._checks import alternatives


@dataclass(frozen=True)
class Activation(ABC):
    """A frozen dataclass whose fields are its parameters. `ACTIVATIONS` lists them all."""

    name: ClassVar[str]
    gated: ClassVar[bool] = True
    """Whether it takes the sums of gate and up, or those of up alone."""

    @abstractmethod
    def __call__(self, *sums: Any, **named: Any) -> torch.Tensor:
        """Applies the activation in torch."""

    @property
    def constants(self) -> tuple[float, float, float]:
        """The three numbers that FC1's kernels take at run time: a limit, alpha and beta."""
        return math.inf, 1.0, 0.0

    @property
    def key_text(self) -> str:
        """Its name and the parameters that differ from their defaults, as a key spells them."""
        changed = vars(self).items() - vars(ACTIVATIONS[self.name]).items()
        return self.name + "".join(f" {name}={value!r}" for name, value in sorted(changed))


@dataclass(frozen=True)
class SwiGLU(Activation):
    """`g * sigmoid(alpha * g) * (u + beta)`. A limit caps g from above, and u on both sides."""

    limit: float | None = None
    alpha: float = 1.0
    beta: float = 0.0

    name: ClassVar[str] = "swiglu"

    def __post_init__(self) -> None:
        if self.limit == math.inf:
            object.__setattr__(self, "limit", None)
        for field in ("alpha", "beta") if self.limit is None else ("limit", "alpha", "beta"):
            value = getattr(self, field)
            if isinstance(value, bool) or not isinstance(value, numbers.Real):
                raise TypeError(f"SwiGLU's {field} must be a number, got {value!r}")
            if not math.isfinite(value):
                raise ValueError(f"SwiGLU's {field} must be finite, got {value}")
            object.__setattr__(self, field, float(value))
        if self.limit is not None and self.limit <= 0:
            raise ValueError(f"SwiGLU's limit must be positive or None, got {self.limit}")

    @property
    @override
    def constants(self) -> tuple[float, float, float]:
        return self.limit or math.inf, self.alpha, self.beta

    @override
    def __call__(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        if (self.alpha, self.beta) == (1, 0):
            # The same in two launches, which counts for a block's shared experts.
            return torch.nn.functional.silu(gate) * up
        return gate * torch.sigmoid(self.alpha * gate) * (up + self.beta)


@dataclass(frozen=True)
class GeGLU(Activation):
    """`gelu(g) * u`, with the tanh form of GELU."""

    name: ClassVar[str] = "geglu"

    @override
    def __call__(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.gelu(gate, approximate="tanh") * up


@dataclass(frozen=True)
class ReLU2(Activation):
    """`max(u, 0) ** 2`, for experts with no gate."""

    name: ClassVar[str] = "relu2"
    gated: ClassVar[bool] = False

    @override
    def __call__(self, up: torch.Tensor) -> torch.Tensor:
        return up.relu().square()


ACTIVATIONS: dict[str, Activation] = {a.name: a for a in (SwiGLU(), GeGLU(), ReLU2())}
"""By name, each with its default parameters."""


def check_activation(activation: object) -> Activation:
    """Raises `TypeError` for anything but a registered activation, a subclass of one included."""
    known = ACTIVATIONS.get(getattr(activation, "name", ""))
    if not isinstance(activation, Activation) or type(activation) is not type(known):
        calls = alternatives([f"{type(each).__name__}()" for each in ACTIVATIONS.values()])
        raise TypeError(f"activation must be {calls}, got {activation!r}")
    return activation


def from_key_text(text: str) -> Activation:
    """The inverse of `Activation.key_text`."""
    with suppress(KeyError, SyntaxError, TypeError, ValueError):
        name, *options = text.split()
        pairs = (option.split("=") for option in options)
        return replace(ACTIVATIONS[name], **{field: literal_eval(value) for field, value in pairs})
    raise ValueError(f"activation is {text!r}, which no layer has")
