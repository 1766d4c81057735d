"""FC1's activations, computed in float32. NaN passes through all of them."""

import triton
import triton.language as tl


@triton.jit
def _clamp(values: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(values, limit, tl.PropagateNan.ALL), -limit, tl.PropagateNan.ALL)


@triton.jit
def _swish(values: tl.tensor, alpha: tl.tensor, cubic: tl.tensor) -> tl.tensor:
    """SiLU, or with a cubic term GELU's tanh form."""
    return values / (1 + tl.exp(-values * (alpha + cubic * values * values)))


@triton.jit
def _gelu(values: tl.tensor) -> tl.tensor:
    return values * (0.5 + 0.5 * tl.erf(values * 0.7071067811865476))


@triton.jit
def _soft_cap(values: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """`cap * tanh(values / cap)`. Near 0 the quotient cancels, so the series stands in."""
    ratio = values * (1 / cap)
    square = ratio * ratio
    series = values * (1 + square * (-1 / 3 + square * (2 / 15)))
    return tl.where(square < 1 / 64, series, cap * (1 - 2 / (1 + tl.exp(2 * ratio))))


@triton.jit
def activate_gated(
    values: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    cubic: tl.tensor,
    beta: tl.tensor,
    formula: tl.constexpr,
) -> tl.tensor:
    """Rows alternate 8 of gate and 8 of up."""
    rows: tl.constexpr = values.shape[0]
    tokens: tl.constexpr = values.shape[1]
    gate, up = tl.split(tl.permute(tl.reshape(values, (rows // 16, 2, 8, tokens)), (0, 2, 3, 1)))
    if formula == "gated":
        gate = tl.minimum(gate, limit, tl.PropagateNan.ALL)
        up = _clamp(up, limit)
        result = _swish(gate, alpha, cubic) * (up + beta)
    elif formula == "step_swiglu":
        result = tl.minimum(gate / (1 + tl.exp(-gate)), limit, tl.PropagateNan.ALL)
        result *= _clamp(up, limit)
    elif formula == "situ":
        result = _soft_cap(gate, beta) / (1 + tl.exp(-gate)) * _soft_cap(up, limit)
    else:
        tl.static_assert(formula == "geglu_erf")
        result = _gelu(gate) * up
    return tl.reshape(result, (rows // 2, tokens))


@triton.jit
def activate_ungated(
    values: tl.tensor, alpha: tl.tensor, cubic: tl.tensor, formula: tl.constexpr
) -> tl.tensor:
    """Every row is one of up."""
    if formula == "relu2":
        values = tl.maximum(values, 0.0, tl.PropagateNan.ALL)
        values *= values
    elif formula == "swish":
        values = _swish(values, alpha, cubic)
    else:
        tl.static_assert(formula == "gelu")
        values = _gelu(values)
    return values
