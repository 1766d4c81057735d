"""From sums to activations, in float32."""

import math
from collections.abc import Callable, Sequence

import cutlass
from cutlass import Float32, Int32, Int64, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.scheduler import Work
from moe_gemm.backends.cutedsl.kernels.specs import ACTIVATION_INPUTS, Fc1Args, GemmArgs
from moe_gemm.formats.geometry import PANEL_ROWS

LOG2_E = math.log2(math.e)
GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715


def _sigmoid_of_minus_log2(exponent: Float32) -> Float32:
    # Not tanh.approx: its absolute error would swamp the small values of a closed gate.
    power = ptx.asm("ex2.approx.ftz.f32 $0, $1;", [exponent], [Float32])[0]
    return cute.arch.rcp_approx(power + 1.0)


def swiglu(gate: Float32, up: Float32, args: Fc1Args) -> Float32:
    """No limit is an infinite one. NaN passes through the clamps."""
    gate = cute.arch.fmin(gate, args.limit, nan=True)
    up = ptx.asm("min.NaN.xorsign.abs.f32 $0, $1, $2;", [up, args.limit], [Float32])[0]
    return gate * _sigmoid_of_minus_log2(gate * (args.alpha * -LOG2_E)) * (up + args.beta)


def geglu(gate: Float32, up: Float32, _: Fc1Args) -> Float32:
    """The tanh form, written with (1 + tanh(z)) / 2 = sigmoid(2z)."""
    slope = gate * gate * (-LOG2_E * GELU_SLOPE * GELU_CUBIC) - LOG2_E * GELU_SLOPE
    return gate * _sigmoid_of_minus_log2(gate * slope) * up


def relu2(value: Float32, _: Fc1Args) -> Float32:
    """The square of the positive part."""
    positive = cute.arch.fmax(value, Float32(0.0), nan=True)
    return positive * positive


FUNCTIONS: dict[str, Callable[..., Float32]] = {f.__name__: f for f in (swiglu, geglu, relu2)}


def activate(
    activation: str, runs: Sequence[Sequence[Float32]], args: Fc1Args
) -> list[list[Float32]]:
    """From runs of sums, which alternate between gate and up if there is a gate."""
    function, count = FUNCTIONS[activation], ACTIVATION_INPUTS[activation]
    groups = (runs[first : first + count] for first in range(0, len(runs), count))
    return [[function(*sums, args) for sums in zip(*group, strict=True)] for group in groups]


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


def bias_address(args: GemmArgs, work: Work, row: Int32, span: int) -> Int64:
    """Of `span` weight rows from `row`. Rows beyond the matrix are not stored, so any will do."""
    rows = args.panels * PANEL_ROWS
    return args.biases + Int64(work.expert * rows + cutlass.min(row, rows - span)) * 4
