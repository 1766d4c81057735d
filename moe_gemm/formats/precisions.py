"""A precision says how a layer's activations meet its weights. This is the table of them."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.nn.functional import pad
from typing_extensions import override

from moe_gemm.formats import e4m3, nvfp4
from moe_gemm.formats.base import Matrix
from moe_gemm.formats.fp8 import FP8Tensor
from moe_gemm.formats.geometry import FP8_CHUNK_K


@dataclass(frozen=True)
class InputFormat:
    """What both GEMMs' inputs are rounded to. This base leaves them in 16 bits."""

    is_quantized: ClassVar[bool] = False
    is_calibrated: ClassVar[bool] = False
    """Whether it takes its global scales from a layer's `input_scales`."""

    def regroup(self, x: Matrix) -> Matrix:
        """Brings an x that has this format's codes, but other scales, into this very format."""
        return x

    def takes_as_it_is(self, x: Matrix) -> bool:
        """Whether x comes in this very format, and so is not rounded again."""
        return False

    def round_x(self, values: torch.Tensor, scale: float | None) -> torch.Tensor:
        """FC1's input, as it is multiplied."""
        return values

    def round_hidden(self, values: torch.Tensor, scale: float | None) -> torch.Tensor:
        """FC2's input, as it is multiplied."""
        return self.round_x(values, scale)


class NVFP4Inputs(InputFormat):
    """Blocks of 16 have dynamic scales, under a calibrated global scale."""

    is_quantized = is_calibrated = True

    @override
    def takes_as_it_is(self, x: Matrix) -> bool:
        return isinstance(x, nvfp4.NVFP4Tensor)

    @override
    def round_x(self, values: torch.Tensor, scale: float | None) -> torch.Tensor:
        global_scale = torch.tensor(scale, dtype=torch.float32, device=values.device)
        return nvfp4.quantize_with_scale(values, global_scale).dequantize().to(values.dtype)


class FP8Inputs(InputFormat):
    """x has a scale per token. FC2's input has a power of two per token and 128 channels."""

    is_quantized = True

    @override
    def regroup(self, x: Matrix) -> Matrix:
        if not isinstance(x, FP8Tensor) or self.takes_as_it_is(x):
            return x
        # Groups whose scales differ by powers of two are then shifted, and not rounded again.
        values = x.dequantize()
        least = e4m3.scale_for(values.abs().amax(-1, keepdim=True))
        scales = e4m3.shifted_above(x.row_scales()[..., :1], least)
        return FP8Tensor(e4m3.encode(values * (1 / scales)), scales)

    @override
    def takes_as_it_is(self, x: Matrix) -> bool:
        return isinstance(x, FP8Tensor) and x.scales.shape[-1] == 1

    @override
    def round_x(self, values: torch.Tensor, scale: float | None) -> torch.Tensor:
        return e4m3.rounded(values, e4m3.scale_for(values.abs().amax(-1, keepdim=True)))

    @override
    def round_hidden(self, values: torch.Tensor, scale: float | None) -> torch.Tensor:
        width = values.shape[-1]
        # Kernels hold the values in bfloat16 until they know the largest.
        staged = values.bfloat16().to(values.dtype)
        groups = pad(staged, (0, -width % FP8_CHUNK_K)).unflatten(-1, (-1, FP8_CHUNK_K))
        scales = e4m3.coarse_scale_above(e4m3.scale_for(groups.abs().amax(-1, keepdim=True)))
        return e4m3.rounded(groups, scales).flatten(-2)[..., :width]


@dataclass(frozen=True)
class Precision:
    """One row of the table. Each `WeightFormat` names the precisions that take it."""

    name: str
    inputs: InputFormat
    implied_weights: str = ""
    """The format that a key stands for if it names none, as keys did when there was one."""


PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision("w4a16", InputFormat(), "nvfp4"),
        Precision("w4a8", FP8Inputs(), "nvfp4"),
        Precision("w4a4", NVFP4Inputs(), "nvfp4"),
        Precision("w8a16", InputFormat(), "fp8"),
        Precision("w8a8", FP8Inputs(), "fp8"),
        Precision("w12a16", InputFormat(), "fp12"),
        Precision("bf16", InputFormat(), "bf16"),
    )
}
