"""From sums to activations, in float32."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import cutlass
from cutlass import Float32, Int32, Int64, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.scheduler import Work
from moe_gemm.backends.cutedsl.kernels.specs import (
    ACTIVATION_INPUTS,
    HIDDEN_ENCODE,
    Fc1Args,
    GemmArgs,
)
from moe_gemm.formats.geometry import PANEL_ROWS

LOG2_E = math.log2(math.e)
GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715
LOG2_NORMAL_TAIL = (
    -9.564748e-07,
    4.12836e-05,
    -7.49324e-04,
    7.721629e-03,
    -5.224639e-02,
    -0.4601844,
    -1.150663,
    -1.0,
)
"""A fit of `log2(erfc(x / sqrt(2)) / 2)` for x >= 0, highest power first. It falls without end.

The tail that it gives has a relative error under 5e-5 up to x = 4, and under 2e-4 up to 6.
"""


class Constants(Protocol):
    """The part of a kernel's arguments that an activation reads."""

    @property
    def limit(self) -> float:
        """A bound on the values."""

    @property
    def alpha(self) -> float:
        """The slope of the gate's sigmoid."""

    @property
    def beta(self) -> float:
        """An offset, or a second bound."""


def _exp2(exponent: Float32) -> Float32:
    return ptx.asm("ex2.approx.ftz.f32 $0, $1;", [exponent], [Float32])[0]


def _sigmoid_of_minus_log2(exponent: Float32) -> Float32:
    # Not tanh.approx: its absolute error would swamp the small values of a closed gate.
    return cute.arch.rcp_approx(_exp2(exponent) + 1.0)


def _clamp(value: Float32, limit: Float32) -> Float32:
    return ptx.asm("min.NaN.xorsign.abs.f32 $0, $1, $2;", [value, limit], [Float32])[0]


def _soft_cap(value: Float32, cap: Float32) -> Float32:
    ratio = value * cute.arch.rcp_approx(cap)
    return cap * ptx.asm("tanh.approx.f32 $0, $1;", [ratio], [Float32])[0]


def relu2(value: Float32, _: Constants) -> Float32:
    """The square of the positive part."""
    positive = cute.arch.fmax(value, Float32(0.0), nan=True)
    return positive * positive


def silu(value: Float32, _: Constants) -> Float32:
    """The value times its sigmoid."""
    return value * _sigmoid_of_minus_log2(value * -LOG2_E)


def gelu(value: Float32, _: Constants) -> Float32:
    """The exact form, from the normal tail, which keeps small values that `1 + erf` would lose."""
    size = ptx.asm("abs.f32 $0, $1;", [value], [Float32])[0]
    exponent = Float32(LOG2_NORMAL_TAIL[0])
    for coefficient in LOG2_NORMAL_TAIL[1:]:
        exponent = exponent * size + coefficient
    tail = _exp2(exponent)
    return value * Float32(cutlass.select_(value < 0.0, tail, 1.0 - tail))


def gelu_tanh(value: Float32, _: Constants) -> Float32:
    """The tanh form, written with (1 + tanh(z)) / 2 = sigmoid(2z)."""
    slope = value * value * (-LOG2_E * GELU_SLOPE * GELU_CUBIC) - LOG2_E * GELU_SLOPE
    return value * _sigmoid_of_minus_log2(value * slope)


def swiglu(gate: Float32, up: Float32, args: Constants) -> Float32:
    """No limit is an infinite one. NaN passes through the clamps."""
    gate = cute.arch.fmin(gate, args.limit, nan=True)
    up = _clamp(up, args.limit)
    return gate * _sigmoid_of_minus_log2(gate * (args.alpha * -LOG2_E)) * (up + args.beta)


def step_swiglu(gate: Float32, up: Float32, args: Constants) -> Float32:
    """The gate is capped after its SiLU."""
    return cute.arch.fmin(silu(gate, args), args.limit, nan=True) * _clamp(up, args.limit)


def situ(gate: Float32, up: Float32, args: Constants) -> Float32:
    """The gate's soft cap is `beta`, and up's is `limit`."""
    opened = _soft_cap(gate, args.beta) * _sigmoid_of_minus_log2(gate * -LOG2_E)
    return opened * _soft_cap(up, args.limit)


def geglu(gate: Float32, up: Float32, args: Constants) -> Float32:
    """The gate passes through GELU's tanh form."""
    return gelu_tanh(gate, args) * up


def geglu_erf(gate: Float32, up: Float32, args: Constants) -> Float32:
    """The gate passes through GELU's exact form."""
    return gelu(gate, args) * up


FUNCTIONS: dict[str, Callable[..., Float32]] = {name: globals()[name] for name in ACTIVATION_INPUTS}


def activate(
    activation: str, runs: Sequence[Sequence[Float32]], args: Constants
) -> list[list[Float32]]:
    """Activates runs of accumulators, which alternate between gate and up if there is a gate."""
    function, count = FUNCTIONS[activation], ACTIVATION_INPUTS[activation]
    groups = (runs[first : first + count] for first in range(0, len(runs), count))
    return [[function(*acc, args) for acc in zip(*group, strict=True)] for group in groups]


def load_fc1_alphas(
    activation: str, args: GemmArgs, fc1: Fc1Args, work: Work, *, w4a4: bool
) -> list[Float32]:
    """What turns the sums of gate and up, or of up alone, into their values."""
    count = ACTIVATION_INPUTS[activation]
    alphas = ptx.load(args.global_scales + Int64(work.expert) * (4 * count), count, Float32)
    if not w4a4:
        return alphas
    x_scale = ptx.load(fc1.x_global_scale, kind=Float32)[0]
    return [alpha * x_scale for alpha in alphas]


def load_hidden_encode(fc1: Fc1Args) -> Float32:
    """Under W4A4, what FC1's output is multiplied by before it is quantised."""
    return ptx.load(fc1.input_scales + HIDDEN_ENCODE, kind=Float32)[0]


def bias_address(args: GemmArgs, work: Work, row: Int32, span: int) -> Int64:
    """The address of `span` biases from `row` on. Rows beyond the matrix get any valid one."""
    rows = args.panels * PANEL_ROWS
    return args.biases + Int64(work.expert * rows + cutlass.min(row, rows - span)) * 4
