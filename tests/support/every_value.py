"""INT4 and FP12 matrices that use all that their formats allow."""

import torch

from moe_gemm import FP12Tensor, INT4Tensor
from moe_gemm.formats.geometry import INT4_LAYOUTS
from moe_gemm.formats.registry import FORMATS
from tests.support import reference

INT4_KERNELS = [layout.name for layout in INT4_LAYOUTS if layout == layout.packed]
"""One format for each way to decode INT4."""


def any_int4(weights, shape, generator):
    """Rounded Gaussian rows of different sizes. Some scales are negative, and some zero."""
    device = generator.device
    sizes = 2 ** (2 * torch.rand(*shape[:-1], 1, generator=generator, device=device) - 1.5)
    values = torch.randn(shape, generator=generator, device=device) * sizes / shape[-1] ** 0.5
    matrix = weights.quantize(values)
    draws = torch.rand(matrix.scales.shape, generator=generator, device=device)
    scales = matrix.scales.where(draws > 0.4, -matrix.scales) * (draws > 0.03)
    return INT4Tensor(matrix.codes, scales, matrix.zero_points)


def every_int4(weights, rows, width, device):
    """Any codes and zero points, under scales of both signs from all over their dtype's range.

    Those in float32 have 12 bits, which a product keeps until it is rounded.
    """
    generator = torch.Generator().manual_seed(0)
    matrix = FORMATS[weights].blank((rows, width), torch.empty)
    matrix.codes.random_(256, generator=generator)
    if matrix.zero_points is not None:
        matrix.zero_points.random_(16, generator=generator)
    shape, is_narrow = matrix.scales.shape, matrix.scales.dtype == torch.float16
    powers = torch.randint(*(-34, 4) if is_narrow else (-80, 20), shape, generator=generator)
    matrix.scales.copy_(torch.randint(-4000, 4000, shape, generator=generator) * 2.0**powers)
    matrix.scales[::7, 0] = 0
    return matrix.to(device)


def every_fp12(rows, width, device):
    """All 4096 codes, in rows whose largest weights are from 2^-12 to 2^88."""
    generator = torch.Generator().manual_seed(0)
    bits = torch.randperm(rows * width, generator=generator).view(rows, width) % 4096
    high = bits // 256
    shifts = torch.linspace(100, 200, rows)[torch.randperm(rows, generator=generator), None]
    parts = bits % 256, high[:, ::2] + 16 * high[:, 1::2], shifts
    return FP12Tensor(*(part.byte() for part in parts)).to(device)


def every_matrix(weights, rows, width, device):
    if weights == "fp12":
        return every_fp12(rows, width, device)
    return every_int4(weights, rows, width, device)


def as_multiplied(matrix):
    """Its values in float64. Kernels round an INT4 weight once, to bfloat16."""
    values = reference.values(matrix)
    return values.bfloat16().double() if isinstance(matrix, INT4Tensor) else values
