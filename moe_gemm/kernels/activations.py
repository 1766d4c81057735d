"""FC1's activations, in float32."""

import math

from cutlass import Float32, cute

from moe_gemm.kernels import ptx
from moe_gemm.kernels.specs import Fc1Args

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
