"""How engines store experts: `w13_*` parameters hold gate and up, and `w2_*` ones hold down."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from moe_gemm import NVFP4Tensor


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


BF16 = Scheme("bf16", ("weight",), torch.Tensor.detach)
NVFP4_MODELOPT = Scheme("nvfp4", ("weight", "weight_scale", "weight_scale_2"), _nvfp4)
NVFP4_COMPRESSED = Scheme(
    "nvfp4",
    ("weight_packed", "weight_scale", "weight_global_scale"),
    _nvfp4_divided,
    input_scale="input_global_scale",
    inverts_input_scale=True,
)
