"""The NVFP4 format: 4-bit e2m1 codes, an e4m3 scale per 16 of them, and a scale per matrix."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from typing_extensions import override

from moe_gemm._checks import check_tensor
from moe_gemm.formats import e2m1, e4m3
from moe_gemm.formats.base import (
    Allocator,
    Matrix,
    QuantizedTensor,
    WeightFormat,
    check_elements,
    check_quantizable,
    copy_matrix,
    random_bytes,
)
from moe_gemm.formats.e2m1 import MAX_CODE
from moe_gemm.formats.folding import check_folding

BLOCK = 16
MAX_BLOCK_SCALE = 448.0
MAX_SCALE_BYTE = 0x7E
TOP_FOLDED_EXPONENT = 5
"""W4A8 takes each row's largest scale to this binade, where 6 times it still fits e4m3."""
_LEAST_RANDOM_SCALE_BYTE = 0x68
_RMS_OF_RANDOM_VALUES = 667.0


@dataclass(frozen=True, eq=False)
class NVFP4Tensor(QuantizedTensor):
    """Matrices whose values are `code * block_scale * global_scale`.

    Attributes:
        codes: uint8 `[..., N, K/2]`, the even element in the low nibble.
        block_scales: float8_e4m3fn `[..., N, K/16]`, row-major.
        global_scale: float32 `[...]`, a multiplier and not its reciprocal.
    """

    codes: torch.Tensor
    block_scales: torch.Tensor
    global_scale: torch.Tensor

    def __post_init__(self) -> None:
        check_tensor("codes", self.codes, (torch.uint8,))
        if self.codes.ndim < 2 or self.codes.shape[-1] % (BLOCK // 2):
            raise ValueError(
                f"codes must be [..., N, K/2] with K a multiple of {BLOCK}, "
                f"got shape {list(self.codes.shape)}"
            )
        *matrices, rows, width = self.shape
        scales_shape = (*matrices, rows, width // BLOCK)
        check_tensor(
            "block_scales", self.block_scales, (torch.float8_e4m3fn,), scales_shape, self.device
        )
        check_tensor("global_scale", self.global_scale, (torch.float32,), (*matrices,), self.device)

    @property
    @override
    def shape(self) -> torch.Size:
        return torch.Size((*self.codes.shape[:-1], 2 * self.codes.shape[-1]))

    @override
    def dequantize(self) -> torch.Tensor:
        blocks = e2m1.decode(self.codes).reshape(*self.block_scales.shape, BLOCK)
        blocks *= self.block_scales.float()[..., None]
        return blocks.reshape(self.shape).mul_(self.global_scale[..., None, None])


class InputScales(NamedTuple):
    """W4A4's global scales of the two GEMMs' inputs, in device memory for graphs to see."""

    values: torch.Tensor
    """float32 `[4]`: FC1's and FC2's, and then their reciprocals."""

    @staticmethod
    def on(device: torch.device, scales: tuple[float, float]) -> "InputScales":
        """Makes the scales for calls on a device."""
        with torch.inference_mode(False):
            made = InputScales(torch.empty(4, dtype=torch.float32, device=device))
        made.overwrite(scales)
        return made

    def overwrite(self, scales: tuple[float, float]) -> None:
        """Rounds both to float32, and stores them in place."""
        pair = torch.tensor(scales, dtype=torch.float32, device="cpu")
        self.values.copy_(torch.cat([pair, 1 / pair]))

    def pair(self) -> torch.Tensor:
        """Returns a copy of FC1's and FC2's scales."""
        return self.values[:2].clone()

    def read(self) -> tuple[float, float]:
        """Returns FC1's and FC2's scales as numbers, which waits for the device."""
        fc1, fc2, *_ = self.values.tolist()
        return fc1, fc2


def check_scales(name: str, tensor: NVFP4Tensor) -> None:
    """Refuses scales that no quantiser writes. This reads the data, so it waits for the device."""
    scale_bytes = tensor.block_scales.view(torch.uint8)
    if scale_bytes.numel() and int(scale_bytes.max()) > MAX_SCALE_BYTE:
        index = (scale_bytes > MAX_SCALE_BYTE).nonzero()[0].tolist()
        raise ValueError(
            f"{name}.block_scales must be neither negative nor NaN (bytes 0x00 to 0x7E), "
            f"got byte 0x{int(scale_bytes[tuple(index)]):02X} at {index}"
        )
    scale = tensor.global_scale
    check_elements(f"{name}.global_scale", scale, scale.isfinite(), "finite")


def row_factors(matrix: NVFP4Tensor) -> torch.Tensor:
    """`[..., N, 1]`: the powers of two that W4A8 takes out of each row, for the rest to fit e4m3.

    The scale of a block of zeros means nothing, and does not count.
    """
    scales = matrix.block_scales.float() * e2m1.nonzero_blocks(matrix.codes, BLOCK)
    largest = scales.amax(-1, keepdim=True).clamp(min=2.0**-9)
    return (largest.view(torch.int32) & 0x7F800000).view(torch.float32) / (1 << TOP_FOLDED_EXPONENT)


def quantize_with_scale(tensor: torch.Tensor, global_scale: torch.Tensor) -> NVFP4Tensor:
    """Quantises under a given global scale. Values beyond its range clip; NaN stays NaN."""
    blocks = tensor.float().unflatten(-1, (tensor.shape[-1] // BLOCK, BLOCK))
    encode = (1 / global_scale)[..., None, None, None]
    # By a tensor, as the kernels divide: on a GPU, torch multiplies by a number's reciprocal.
    scales = encode * blocks.abs().amax(-1, keepdim=True) / torch.full_like(encode, MAX_CODE)
    scales = scales.clamp(max=MAX_BLOCK_SCALE).to(torch.float8_e4m3fn)
    rounded = scales.float()
    codes = e2m1.encode(torch.where(rounded > 0, blocks * encode / rounded, 0.0).flatten(-2))
    return NVFP4Tensor(codes, scales[..., 0], global_scale)


def quantize_nvfp4(tensor: torch.Tensor) -> NVFP4Tensor:
    """Quantises `[..., N, K]` with one global scale per matrix, rounding to nearest even."""
    largest, tensor = check_quantizable(tensor, BLOCK), tensor.detach()
    # The floor keeps the reciprocal finite.
    scale = (largest / (MAX_CODE * MAX_BLOCK_SCALE)).clamp(min=torch.finfo(torch.float32).tiny)
    scale = torch.where(largest > 0, scale, 1.0)
    # One matrix at a time: the float32 temporaries of all experts would not fit.
    matrices = tensor.reshape(-1, *tensor.shape[-2:])
    stack = NVFP4.blank(matrices.shape, matrices.new_empty)
    for index, pair in enumerate(zip(matrices, scale.flatten(), strict=True)):
        copy_matrix(quantize_with_scale(*pair), stack[index])
    rows = (*tensor.shape[:-1], -1)
    return NVFP4Tensor(stack.codes.view(rows), stack.block_scales.view(rows), scale)


class NVFP4Format(WeightFormat):
    """A matrix is an `NVFP4Tensor`."""

    name, title, holder = "nvfp4", "NVFP4", "an NVFP4Tensor (see quantize_nvfp4)"
    part_names = NVFP4Tensor.__match_args__
    bytes_per_weight = 1 / 2 + 1 / BLOCK
    precisions = ("w4a16", "w4a8", "w4a4")
    auto_precisions = ("w4a4", "w4a16")

    @override
    def holds(self, matrix: object) -> bool:
        return isinstance(matrix, NVFP4Tensor)

    @override
    def from_parts(self, parts: Iterable[torch.Tensor]) -> NVFP4Tensor:
        return NVFP4Tensor(*parts)

    @override
    def blank(self, shape: tuple[int, ...], allocate: Allocator) -> NVFP4Tensor:
        *rows, width = shape
        return NVFP4Tensor(
            allocate((*rows, width // 2), dtype=torch.uint8),
            allocate((*rows, width // BLOCK), dtype=torch.float8_e4m3fn),
            allocate(tuple(shape[:-2]), dtype=torch.float32),
        )

    @override
    def quantize(self, tensor: torch.Tensor) -> NVFP4Tensor:
        return quantize_nvfp4(tensor)

    @override
    def validate(self, name: str, matrix: Matrix) -> None:
        assert isinstance(matrix, NVFP4Tensor)
        check_scales(name, matrix)

    @override
    def check_precision(self, name: str, matrix: Matrix, precision: str) -> None:
        assert isinstance(matrix, NVFP4Tensor)
        if precision == "w4a8":
            scales, sizes = matrix.block_scales, matrix.global_scale.abs()
            largest = scales.view(torch.uint8).amax((1, 2)).view(scales.dtype).float() * sizes
            check_folding(name, matrix, self, largest, lambda i: scales[i].float() * sizes[i])

    @override
    def multiplied(self, matrix: Matrix, precision: str) -> torch.Tensor:
        assert isinstance(matrix, NVFP4Tensor)
        if precision != "w4a8":
            return matrix.dequantize()
        unscaled = replace(matrix, global_scale=torch.ones_like(matrix.global_scale)).dequantize()
        return e4m3.rounded(unscaled, row_factors(matrix)) * matrix.global_scale[..., None, None]

    @override
    def random(self, shape: tuple[int, int, int], generator: torch.Generator) -> NVFP4Tensor:
        experts, rows, width = shape
        spread = 0.75 + 0.5 * torch.rand(experts, generator=generator, device=generator.device)
        codes = random_bytes(0, 256, (experts, rows, width // 2), generator)
        scale_range = _LEAST_RANDOM_SCALE_BYTE, MAX_SCALE_BYTE + 1
        scales = random_bytes(*scale_range, (experts, rows, width // BLOCK), generator)
        global_scale = spread.float() / (_RMS_OF_RANDOM_VALUES * math.sqrt(width))
        return NVFP4Tensor(codes, scales.view(torch.float8_e4m3fn), global_scale)


NVFP4 = NVFP4Format()
