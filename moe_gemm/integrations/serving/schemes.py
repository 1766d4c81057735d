"""How engines store experts: `w13_*` parameters hold gate and up, and `w2_*` ones hold down."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from moe_gemm import FP8Tensor, MXFP4Tensor, NVFP4Tensor

FP8_BLOCK_SIZE = 128


@dataclass(frozen=True)
class Scheme:
    """One weight format under one producer's parameter names.

    Attributes:
        weights: The format's name, as `FusedMoE.unsupported` takes it.
        parts: The parameters of a matrix, without `w13_` or `w2_`.
        matrix: Makes our tensor from one matrix's share of each part. A scalar is `[L, 1]`.
        input_scale: The parameter with the inputs' calibrated scales, which only W4A4 reads.
        inverts_input_scale: Whether that holds reciprocals.
    """

    weights: str
    parts: tuple[str, ...]
    matrix: Callable[..., Any]
    input_scale: str = "input_scale"
    inverts_input_scale: bool = False


def _nvfp4(codes: torch.Tensor, scales: torch.Tensor, multiplier: torch.Tensor) -> NVFP4Tensor:
    return NVFP4Tensor(codes, scales, multiplier[:, 0])


def _nvfp4_divided(codes: torch.Tensor, scales: torch.Tensor, divisor: torch.Tensor) -> NVFP4Tensor:
    return _nvfp4(codes, scales, 1 / divisor)


def _fp8_tensor(codes: torch.Tensor, multiplier: torch.Tensor) -> FP8Tensor:
    return FP8Tensor(codes, multiplier[:, :, None])


def _mxfp4_signed(codes: torch.Tensor, powers_of_two: torch.Tensor) -> MXFP4Tensor:
    return MXFP4Tensor(codes.view(torch.uint8), powers_of_two.to(torch.float8_e8m0fnu))


BF16 = Scheme("bf16", ("weight",), torch.Tensor.detach)
NVFP4_MODELOPT = Scheme("nvfp4", ("weight", "weight_scale", "weight_scale_2"), _nvfp4)
NVFP4_COMPRESSED = Scheme(
    "nvfp4",
    ("weight_packed", "weight_scale", "weight_global_scale"),
    _nvfp4_divided,
    input_scale="input_global_scale",
    inverts_input_scale=True,
)
FP8_BLOCK = Scheme("fp8", ("weight", "weight_scale_inv"), FP8Tensor)
FP8_BLOCK_COMPRESSED = Scheme("fp8", ("weight", "weight_scale"), FP8Tensor)
FP8_CHANNEL = Scheme("fp8_channel", ("weight", "weight_scale"), FP8Tensor)
FP8_TENSOR = Scheme("fp8_tensor", ("weight", "weight_scale"), _fp8_tensor)
MXFP4 = Scheme("mxfp4", ("weight", "weight_scale"), MXFP4Tensor)
MXFP4_COMPRESSED = Scheme(
    "mxfp4", ("weight_packed", "weight_scale"), MXFP4Tensor, input_scale="input_global_scale"
)
MXFP4_UNDER_FP8_NAMES = Scheme("mxfp4", ("weight", "weight_scale_inv"), _mxfp4_signed)


def fp8(block: Sequence[int] | None) -> Scheme | None:
    """That of a checkpoint whose `quant_method` is `fp8`. None for blocks of another size."""
    if block is None:
        return FP8_TENSOR
    return FP8_BLOCK if list(block) == [FP8_BLOCK_SIZE] * 2 else None


def fp8_compressed(weights: Any) -> Scheme | None:
    """That of compressed-tensors' `QuantizationArgs` for FP8 weights."""
    if weights.strategy == "block":
        return fp8(weights.block_structure) and FP8_BLOCK_COMPRESSED
    return FP8_CHANNEL if weights.strategy == "channel" else FP8_TENSOR
