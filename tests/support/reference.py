"""The layer in float64, from the format's definition. It shares no code with the product."""

import math

import torch

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
E4M3 = [
    m / 8 * 2.0**-6 if e == 0 else (1 + m / 8) * 2.0 ** (e - 7) for e in range(16) for m in range(8)
][:127]


def table(values, like):
    return torch.tensor(values, dtype=torch.float64, device=like.device)


def split_nibbles(codes):
    return torch.stack([codes % 16, codes // 16], -1).flatten(-2).long()


def decode_e2m1(codes):
    return table(E2M1 + [-v for v in E2M1], codes)[split_nibbles(codes)]


def decode_fp8(codes, scales):
    for axis, size in ((-2, codes.shape[-2]), (-1, codes.shape[-1])):
        if scales.shape[axis] not in (1, size):
            scales = scales.repeat_interleave(128, axis).narrow(axis, 0, size)
    signed = table([*E4M3, math.nan, *(-v for v in E4M3), math.nan], codes)
    return signed[codes.view(torch.uint8).long()] * scales.double()


def decode(codes, block_scales, global_scale):
    values = decode_e2m1(codes)
    scales = table(E4M3, codes)[block_scales.view(torch.uint8).long()]
    return values * scales.repeat_interleave(16, -1) * global_scale.double()[..., None, None]


def decode_mxfp4(codes, block_scales):
    scales = table([2.0 ** (byte - 127) for byte in range(255)], codes)[block_scales.long()]
    return decode_e2m1(codes) * scales.repeat_interleave(32, -1)


def decode_int4(codes, scales, zero_points):
    codes = split_nibbles(codes).double()
    size = codes.shape[-1] // scales.shape[-1]
    zero = 8 if zero_points is None else zero_points.repeat_interleave(size, -1)
    return (codes - zero) * scales.double().repeat_interleave(size, -1)


def decode_fp12(codes, high_bits, shifts):
    high = split_nibbles(high_bits)
    exponents, mantissas = high % 8 * 2 + codes // 128, codes % 128 + 128.0
    mantissas = torch.where(exponents > 0, mantissas, mantissas - 128) * (1 - high // 8 * 2)
    powers = table([2.0 ** (exponent - 134) for exponent in range(255)], codes)
    return mantissas * powers[exponents.clamp(min=1) + shifts]


DECODERS = {
    "NVFP4Tensor": decode,
    "MXFP4Tensor": decode_mxfp4,
    "FP8Tensor": decode_fp8,
    "INT4Tensor": decode_int4,
    "FP12Tensor": decode_fp12,
}


def values(matrix):
    if isinstance(matrix, torch.Tensor):
        return matrix.double()
    return DECODERS[type(matrix).__name__](*vars(matrix).values())


def nearest_even(magnitudes, grid):
    grid = table(grid, magnitudes)
    above = torch.searchsorted(grid, magnitudes.contiguous()).clamp(1, len(grid) - 1)
    lean = 2 * magnitudes - grid[above] - grid[above - 1]
    return grid[torch.where((lean > 0) | ((lean == 0) & (above % 2 == 0)), above, above - 1)]


def round_to_nvfp4(values, global_scale):
    blocks = values.double().unflatten(-1, (-1, 16)) / global_scale
    scales = nearest_even(blocks.abs().amax(-1, keepdim=True) / 6, E4M3)
    codes = nearest_even(torch.where(scales > 0, blocks.abs() / scales, 0.0), E2M1)
    return (blocks.sign() * codes * scales * global_scale).flatten(-2)


def round_to_fp8(values, scales):
    return values.sign() * nearest_even(values.abs() / scales, E4M3) * scales


def round_tokens_to_fp8(x):
    """The quotients are taken in float32, since 16-bit values often lie on a tie."""
    scales = (x.float().abs().amax(-1, keepdim=True) * (1 / 448)).clamp(min=2.0**-126)
    return round_to_fp8((x.float() * (1 / scales)).double(), 1.0) * scales.double()


def sigmoid(values):
    return 1 / (1 + torch.exp(-values))


def gelu(values, approximate):
    if approximate == "none":
        return values / 2 * torch.erfc(-values / math.sqrt(2))
    return values / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (values + 0.044715 * values**3)))


def soft_cap(values, cap):
    return values if cap is None else cap * torch.tanh(values / cap)


def swiglu(a, gate, up):
    limit = a.limit or math.inf
    gate, up = gate.clamp(-math.inf, limit), up.clamp(-limit, limit)
    return gate * sigmoid(a.alpha * gate) * (up + a.beta)


FORMULAS = {
    "SwiGLU": swiglu,
    "StepSwiGLU": lambda a, g, u: (g * sigmoid(g)).clamp(max=a.limit) * u.clamp(-a.limit, a.limit),
    "SiTU": lambda a, g, u: soft_cap(g, a.beta) * sigmoid(g) * soft_cap(u, a.linear_beta),
    "GeGLU": lambda a, g, u: gelu(g, a.approximate) * u,
    "ReLU2": lambda a, g, u: torch.where(u <= 0, 0.0, u * u),
    "SiLU": lambda a, g, u: u * sigmoid(u),
    "GELU": lambda a, g, u: gelu(u, a.approximate),
}


def activate(activation, gate, up):
    return FORMULAS[type(activation).__name__](activation, gate, up)


def linear(rows, matrix, bias, expert):
    if matrix is None:
        return None
    product = rows @ values(matrix[expert]).T
    return product if bias is None else product + bias[expert].double()


def moe(
    matrices,
    activation,
    x,
    ids,
    weights,
    expert_offset=0,
    input_scales=None,
    biases=(None, None, None),
    own_hidden=None,
):
    """`matrices` is gate (or None), up and down.

    For W4A4's two steps, `own_hidden` is a kernel's FC1 output by token and slot, without its
    global scale. It is judged, and then takes the place of the reference's.
    """
    if not isinstance(x, torch.Tensor):
        x = values(x)
    else:
        x = round_to_nvfp4(x, input_scales[0]) if input_scales else x.double()
    out, compared = torch.zeros_like(x), []
    for expert in range(matrices[1].shape[0]):
        tokens, slots = (ids == expert + expert_offset).nonzero(as_tuple=True)
        if not len(tokens):
            continue
        gate, up = (linear(x[tokens], matrices[i], biases[i], expert) for i in (0, 1))
        hidden = activate(activation, gate, up)
        if input_scales:
            hidden = round_to_nvfp4(hidden, input_scales[1])
        if own_hidden is not None:
            compared.append((own_hidden[tokens, slots].double(), hidden / input_scales[1]))
            hidden = compared[-1][0] * input_scales[1]
        rows = linear(hidden, matrices[2], biases[2], expert)
        out.index_add_(0, tokens, rows * weights[tokens, slots, None].double())
    if compared:
        assert_few_flips(*(torch.cat(parts) for parts in zip(*compared, strict=True)))
    return out


def moe_in_two_steps(matrices, activation, x, ids, weights, own_hidden, biases=(None,) * 3):
    """For FP8 activations and local ids: FC1 on the rounded x, and FC2 on the kernel's own FC1.

    That is given by token and slot, and must lie within half an e4m3 step of the true one.
    """
    x = round_tokens_to_fp8(x) if isinstance(x, torch.Tensor) else values(x)
    out = torch.zeros_like(x)
    for expert in range(matrices[1].shape[0]):
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        gate, up = (linear(x[tokens], matrices[i], biases[i], expert) for i in (0, 1))
        true, own = activate(activation, gate, up), own_hidden[tokens, slots].double()
        # Beside the step, bfloat16's rounding and the few bits of the tensor cores' sums.
        allowed = true.abs() * (2**-4 + 2**-7) + true.abs().amax(-1, keepdim=True) * 2**-9
        assert ((own - true).abs() <= allowed).all(), f"expert {expert}'s FC1 is off by over a step"
        rows = linear(own, matrices[2], biases[2], expert)
        out.index_add_(0, tokens, rows * weights[tokens, slots, None].double())
    return out


def assert_few_flips(actual, expected):
    """At most 0.1% differ, each by one step of a code or of its block's scale."""
    actual, expected = actual.view(-1, 16), expected.view(-1, 16)
    largest = torch.maximum(actual.abs(), expected.abs()).amax(1, keepdim=True)
    wrong = (actual - expected).abs()
    flipped = int((~(wrong <= 1e-9 * largest)).sum())
    assert flipped <= 0.001 * wrong.numel(), f"{flipped} of FC1's {wrong.numel()} values differ"
    widest_step = (largest / 3).clamp(min=6 * E4M3[1])
    assert (wrong <= widest_step * (1 + 1e-9)).all(), "one of FC1's values is off by over a step"


def assert_matches(actual, expected, label=""):
    """The accuracy contract. A row that should be zero must be exactly zero."""
    wrong, sizes = (actual.double() - expected).norm(dim=1), expected.norm(dim=1)
    assert wrong.norm() <= 0.006 * sizes.norm(), f"{label} {wrong.norm() / sizes.norm()}"
    bad_rows = (~(wrong <= 0.02 * sizes)).nonzero().flatten()
    assert not len(bad_rows), f"{label} rows {bad_rows[:8].tolist()}"
