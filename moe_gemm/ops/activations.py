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

from moe_gemm._checks import FLOAT32, alternatives, check_choice

GELU_FORMS = ("none", "tanh")
NO_CAP = 2.0**60
"""`cap * tanh(x / cap)` is x for this cap, and NaN for an infinite one."""


@dataclass(frozen=True)
class Activation(ABC):
    """A frozen dataclass whose fields are its parameters. `ACTIVATIONS` lists them all."""

    gated: ClassVar[bool] = True
    """Whether it takes the sums of gate and up, or those of up alone."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The formula's name, in keys, flags and kernels."""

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


def _settle_number(activation: Activation, field: str, *, positive: bool = False) -> None:
    """Checks a parameter and makes it a float, so that 7 and 7.0 have one key."""
    value, title = getattr(activation, field), f"{type(activation).__name__}'s {field}"
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{title} must be a number, got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{title} must be finite, got {value}")
    if positive and not 1 / NO_CAP <= float(value) <= NO_CAP:
        raise ValueError(f"{title} must be positive, from 2**-60 to 2**60, got {value}")
    if abs(float(value)) > FLOAT32.max:
        raise ValueError(f"{title} must be finite in float32, got {value}")
    object.__setattr__(activation, field, float(value))


@dataclass(frozen=True)
class SwiGLU(Activation):
    """`g * sigmoid(alpha * g) * (u + beta)`. A limit caps g from above, and u on both sides."""

    limit: float | None = None
    alpha: float = 1.0
    beta: float = 0.0

    name = "swiglu"

    def __post_init__(self) -> None:
        if isinstance(self.limit, int | float) and self.limit > FLOAT32.max:
            object.__setattr__(self, "limit", None)
        for field in ("alpha", "beta") if self.limit is None else ("limit", "alpha", "beta"):
            _settle_number(self, field)
        if self.limit is not None and self.limit < FLOAT32.tiny:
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
class StepSwiGLU(Activation):
    """`min(silu(g), limit) * clamp(u, -limit, limit)`. Step's models cap after the SiLU."""

    limit: float = 7.0

    name = "step_swiglu"

    def __post_init__(self) -> None:
        _settle_number(self, "limit", positive=True)

    @property
    @override
    def constants(self) -> tuple[float, float, float]:
        return self.limit, 1.0, 0.0

    @override
    def __call__(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        opened = torch.nn.functional.silu(gate)
        return opened.clamp(max=self.limit) * up.clamp(-self.limit, self.limit)


@dataclass(frozen=True)
class SiTU(Activation):
    """`beta * tanh(g / beta) * sigmoid(g) * linear_beta * tanh(u / linear_beta)`.

    The defaults are Kimi-K3's. With `linear_beta=None`, u is taken as it is.
    """

    beta: float = 4.0
    linear_beta: float | None = 25.0

    name = "situ"

    def __post_init__(self) -> None:
        for field in ("beta",) if self.linear_beta is None else ("beta", "linear_beta"):
            _settle_number(self, field, positive=True)

    @property
    @override
    def constants(self) -> tuple[float, float, float]:
        return self.linear_beta or NO_CAP, 1.0, self.beta

    @override
    def __call__(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        if self.linear_beta is not None:
            up = self.linear_beta * torch.tanh(up / self.linear_beta)
        return self.beta * torch.tanh(gate / self.beta) * torch.sigmoid(gate) * up


@dataclass(frozen=True)
class GeGLU(Activation):
    """`gelu(g) * u`, with the tanh form of GELU, or the exact one for `approximate="none"`."""

    approximate: str = "tanh"

    def __post_init__(self) -> None:
        check_choice("GeGLU's approximate", self.approximate, GELU_FORMS)

    @property
    @override
    def name(self) -> str:
        return "geglu" if self.approximate == "tanh" else "geglu_erf"

    @override
    def __call__(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.gelu(gate, approximate=self.approximate) * up


@dataclass(frozen=True)
class ReLU2(Activation):
    """`max(u, 0) ** 2`, for experts with no gate."""

    name = "relu2"
    gated = False

    @override
    def __call__(self, up: torch.Tensor) -> torch.Tensor:
        return up.relu().square()


@dataclass(frozen=True)
class SiLU(Activation):
    """`u * sigmoid(u)`, for experts with no gate."""

    name = "silu"
    gated = False

    @override
    def __call__(self, up: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.silu(up)


@dataclass(frozen=True)
class GELU(Activation):
    """`gelu(u)`, for experts with no gate. As in `torch.nn.GELU`, the default is the exact form."""

    approximate: str = "none"

    gated = False

    def __post_init__(self) -> None:
        check_choice("GELU's approximate", self.approximate, GELU_FORMS)

    @property
    @override
    def name(self) -> str:
        return "gelu_tanh" if self.approximate == "tanh" else "gelu"

    @override
    def __call__(self, up: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.gelu(up, approximate=self.approximate)


ACTIVATIONS: dict[str, Activation] = {
    activation.name: activation
    for activation in (
        SwiGLU(),
        StepSwiGLU(),
        SiTU(),
        GeGLU(),
        GeGLU("none"),
        ReLU2(),
        SiLU(),
        GELU(),
        GELU("tanh"),
    )
}
"""By name, each with its default parameters."""


def check_activation(activation: object) -> Activation:
    """Raises `TypeError` for anything but a registered activation, a subclass of one included."""
    known = ACTIVATIONS.get(getattr(activation, "name", ""))
    if not isinstance(activation, Activation) or type(activation) is not type(known):
        calls = dict.fromkeys(f"{type(each).__name__}()" for each in ACTIVATIONS.values())
        raise TypeError(f"activation must be {alternatives(calls)}, got {activation!r}")
    return activation


def from_key_text(text: str) -> Activation:
    """The inverse of `Activation.key_text`."""
    with suppress(KeyError, SyntaxError, TypeError, ValueError):
        name, *options = text.split()
        pairs = (option.split("=") for option in options)
        return replace(ACTIVATIONS[name], **{field: literal_eval(value) for field, value in pairs})
    raise ValueError(f"activation is {text!r}, which no layer has")
