"""Which of FC1's formulas computes an activation, and with which constants."""

import math
from typing import NamedTuple

from moe_gemm.ops.activations import Activation

GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715


class Formula(NamedTuple):
    """A branch of `kernels.activations`, and the factors of its sigmoid's argument.

    GELU's tanh form shares SiLU's kernel, since (1 + tanh(z)) / 2 = sigmoid(2z).
    """

    name: str
    slope: float = 1.0
    cubic: float = 0.0


FORMULAS = {
    "swiglu": Formula("gated"),
    "step_swiglu": Formula("step_swiglu"),
    "situ": Formula("situ"),
    "geglu": Formula("gated", GELU_SLOPE, GELU_SLOPE * GELU_CUBIC),
    "geglu_erf": Formula("geglu_erf"),
    "relu2": Formula("relu2"),
    "silu": Formula("swish"),
    "gelu": Formula("gelu"),
    "gelu_tanh": Formula("swish", GELU_SLOPE, GELU_SLOPE * GELU_CUBIC),
}
"""The formula for each activation's name."""


def formula_constants(activation: Activation) -> tuple[float, float, float, float]:
    """FC1's arguments `limit`, `alpha`, `cubic` and `beta`."""
    formula, (limit, alpha, beta) = FORMULAS[activation.name], activation.constants
    return limit, alpha * formula.slope, formula.cubic, beta
