"""INT4 matrices that use all that the format allows, and their values by the definition."""

import torch

from moe_gemm import INT4Tensor


def any_int4(weights, shape, generator):
    """Rounded Gaussian rows of different sizes. Some scales are negative, and some zero."""
    device = generator.device
    sizes = 2 ** (2 * torch.rand(*shape[:-1], 1, generator=generator, device=device) - 1.5)
    values = torch.randn(shape, generator=generator, device=device) * sizes / shape[-1] ** 0.5
    matrix = weights.quantize(values)
    draws = torch.rand(matrix.scales.shape, generator=generator, device=device)
    scales = matrix.scales.where(draws > 0.4, -matrix.scales) * (draws > 0.03)
    return INT4Tensor(matrix.codes, scales, matrix.zero_points)


def int4_values(matrix):
    """In float64, with no code of the product."""
    codes = torch.stack([matrix.codes % 16, matrix.codes // 16], -1).flatten(-2).double()
    size = codes.shape[-1] // matrix.scales.shape[-1]
    zero = 8 if matrix.zero_points is None else matrix.zero_points.repeat_interleave(size, -1)
    return (codes - zero) * matrix.scales.double().repeat_interleave(size, -1)
