"""Rounding to e4m3, the 8-bit float that FP8 tensor cores multiply."""

import torch

DTYPE = torch.float8_e4m3fn
MAX_VALUE = 448.0
LEAST_SCALE = 2.0**-126
"""Dynamic scales stop here, so that their reciprocals stay finite."""


def encode(values: torch.Tensor) -> torch.Tensor:
    """The nearest codes. A tie goes to the even one, a larger value clips, and NaN stays NaN."""
    return values.float().clamp(-MAX_VALUE, MAX_VALUE).to(DTYPE)


def scale_for(largest: torch.Tensor) -> torch.Tensor:
    """The float32 scale under which a largest magnitude becomes the largest code."""
    return (largest.float() * (1 / MAX_VALUE)).clamp(min=LEAST_SCALE)


def power_of_two_above(values: torch.Tensor) -> torch.Tensor:
    """The least power of two that is no smaller than each positive, normal float32."""
    return ((values.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)


def shifted_above(scales: torch.Tensor, least: torch.Tensor) -> torch.Tensor:
    """The smallest float32 from each of `least` on that differs from a scale by a power of two."""
    mantissas = scales.view(torch.int32) & 0x7FFFFF
    powers = power_of_two_above((least.view(torch.int32) - mantissas).view(torch.float32))
    return (powers.view(torch.int32) | mantissas).view(torch.float32)


def coarse_scale_above(values: torch.Tensor) -> torch.Tensor:
    """Like `power_of_two_above`, among the odd powers, which a float32's top byte holds alone."""
    return ((values.view(torch.int32).clamp(max=0x7F000000) + 0xFFFFFF) & 0x7F000000).view(
        torch.float32
    )


def rounded(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The values that remain after rounding under some scales, in the same dtype."""
    return encode(values.float() * (1 / scales)).to(values.dtype) * scales.to(values.dtype)
