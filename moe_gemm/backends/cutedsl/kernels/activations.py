"""From sums to activations, in float32."""

import math

import cutlass
from cutlass import Float32, Int32, Int64, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.scheduler import Work
from moe_gemm.backends.cutedsl.kernels.specs import Fc1Args, GemmArgs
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


def relu2(value: Float32) -> Float32:
    """The square of the positive part."""
    positive = cute.arch.fmax(value, Float32(0.0), nan=True)
    return positive * positive


GATED = {"swiglu": swiglu, "geglu": geglu}


def load_fc1_alphas(
    activation: str, args: GemmArgs, fc1: Fc1Args, work: Work, *, w4a4: bool
) -> list[Float32]:
    """What turns the sums of gate and up, or of up alone, into their values."""
    count = 2 if activation in GATED else 1
    alphas = ptx.load(args.global_scales + Int64(work.expert) * (4 * count), count, Float32)
    if not w4a4:
        return alphas
    x_scale = ptx.load(fc1.x_global_scale, kind=Float32)[0]
    return [alpha * x_scale for alpha in alphas]


def bias_address(args: GemmArgs, work: Work, row: Int32, span: int) -> Int64:
    """Of `span` weight rows from `row`. Rows beyond the matrix are not stored, so any will do."""
    rows = args.panels * PANEL_ROWS
    return args.biases + Int64(work.expert * rows + cutlass.min(row, rows - span)) * 4
