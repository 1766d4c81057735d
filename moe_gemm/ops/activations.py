"""The activations between FC1 and FC2."""

import math
import numbers
from dataclasses import dataclass
from typing import ClassVar

import torch


@dataclass(frozen=True)
class SwiGLU:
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

    def __call__(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        """Applies the activation in torch."""
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        if (self.alpha, self.beta) == (1, 0):
            # The same in two launches, which counts for a block's shared experts.
            return torch.nn.functional.silu(gate) * up
        return gate * torch.sigmoid(self.alpha * gate) * (up + self.beta)


@dataclass(frozen=True)
class GeGLU:
    """`gelu(g) * u`, with the tanh form of GELU."""

    name: ClassVar[str] = "geglu"

    def __call__(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        """Applies the activation in torch."""
        return torch.nn.functional.gelu(gate, approximate="tanh") * up


@dataclass(frozen=True)
class ReLU2:
    """`max(u, 0) ** 2`, for experts with no gate."""

    name: ClassVar[str] = "relu2"

    def __call__(self, up: torch.Tensor) -> torch.Tensor:
        """Applies the activation in torch."""
        return up.relu().square()


Activation = SwiGLU | GeGLU | ReLU2
