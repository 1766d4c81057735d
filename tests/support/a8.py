"""Inputs and a float64 reference for the precisions with 8-bit activations."""

import torch

from moe_gemm import FP8Tensor, MXFP4Tensor, NVFP4Tensor, quantize_fp8
from moe_gemm.formats.registry import FORMATS
from tests.support import reference

PRECISIONS = {
    **dict.fromkeys(["mxfp4", "nvfp4"], "w4a8"),
    **dict.fromkeys(["fp8", "fp8_channel", "fp8_tensor"], "w8a8"),
}


def random_matrix(weights, shape, generator):
    """Rows and stretches of K differ in size, so that a scale from the wrong place shows."""

    def sizes(count, run):
        drawn = torch.rand(shape[0], count, generator=generator, device=generator.device)
        return torch.exp2(3 * drawn - 2).repeat_interleave(run, 1)[:, :count]

    values = torch.randn(shape, generator=generator, device=generator.device) / shape[2] ** 0.5
    values *= sizes(shape[1], 3)[:, :, None] * sizes(shape[2], 48)[:, None]
    return FORMATS[weights].quantize(values)


def in_groups(x):
    """As dispatchers send it: a scale for each 128 values of a token."""
    groups = [quantize_fp8(group, "channel") for group in x.float().split(128, 1)]
    codes = torch.cat([group.codes.view(torch.uint8) for group in groups], 1)
    return FP8Tensor(codes.view(torch.float8_e4m3fn), torch.cat([g.scales for g in groups], 1))


def round_to_e4m3(values):
    return values.sign() * reference.nearest_even(values.abs(), reference.E4M3)


def power_below(values):
    """The largest power of two that is no larger, or zero. A GPU's log2 is not exact."""
    mantissas = values.frexp().mantissa
    return torch.where(values == 0, 0, values / (2 * mantissas))


def multiplied(matrix):
    """W4A8 rounds code x scale to e4m3, with a row's largest scale at 2^6, or NVFP4's from 2^5."""
    values = reference.values(matrix)
    if isinstance(matrix, MXFP4Tensor):
        unit = torch.exp2(matrix.block_scales.amax(-1, keepdim=True).double() - 127 - 6)
        return round_to_e4m3(values / unit) * unit
    if isinstance(matrix, NVFP4Tensor):
        unit = power_below(matrix.block_scales.double().amax(-1, keepdim=True)) / 2**5
        unscaled = reference.decode(matrix.codes, matrix.block_scales, values.new_ones(()))
        return round_to_e4m3(unscaled / unit) * unit * matrix.global_scale.double()[..., None, None]
    return values


def rounded_x(x):
    """In float32, step by step as the kernels do: 16-bit inputs have many exact ties."""
    if isinstance(x, FP8Tensor) and x.scales.shape[1] == 1:
        return reference.values(x)
    values = reference.values(x).float()
    scales = (values.abs().amax(1, keepdim=True) * (1 / 448)).clamp(min=2.0**-126)
    if isinstance(x, FP8Tensor):
        first = x.row_scales()[:, :1].double()
        below = first * power_below(scales / first)
        scales = torch.where(below < scales, 2 * below, below).float()
    return round_to_e4m3((values * (1 / scales)).double()) * scales.double()


def moe(matrices, activation, x, ids, weights, own_hidden, expert_offset=0, biases=(None,) * 3):
    """FC2 on `own_hidden`, a kernel's FC1 output by token and slot, once that has been judged."""
    x = rounded_x(x)
    matrices = [None if matrix is None else multiplied(matrix) for matrix in matrices]
    out, exact = torch.zeros_like(x), torch.zeros_like(own_hidden, dtype=torch.float64)
    for expert in range(len(matrices[1])):
        tokens, slots = (ids == expert + expert_offset).nonzero(as_tuple=True)
        gate, up = (reference.linear(x[tokens], matrices[i], biases[i], expert) for i in (0, 1))
        exact[tokens, slots] = reference.activate(activation, gate, up)
        rows = reference.linear(own_hidden[tokens, slots].double(), matrices[2], biases[2], expert)
        out.index_add_(0, tokens, rows * weights[tokens, slots, None].double())
    assert_rounded_from(own_hidden.flatten(0, 1).double(), exact.flatten(0, 1))
    return out


def unrounded_moe(matrices, precision, *arguments, **options):
    """As the direct kernels compute it: the precision's weights, and activations as they are."""
    if precision == "w4a8":
        matrices = [None if matrix is None else multiplied(matrix) for matrix in matrices]
    return reference.moe(matrices, *arguments, **options)


def assert_rounded_from(rounded, exact):
    """Some values within the accuracy contract of `exact` must round to these."""
    half_step = power_below(rounded.abs()) / 2**4
    unrounded = rounded + (exact - rounded).clamp(-half_step, half_step)
    reference.assert_matches(unrounded, exact, "FC1:")
