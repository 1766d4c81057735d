"""The weight formats, by name."""

import torch

from moe_gemm._checks import alternatives
from moe_gemm.formats.base import WeightFormat
from moe_gemm.formats.bf16 import BF16
from moe_gemm.formats.fp8 import FP8_FORMATS
from moe_gemm.formats.mxfp4 import MXFP4
from moe_gemm.formats.nvfp4 import NVFP4

FORMATS: dict[str, WeightFormat] = {
    weights.name: weights for weights in (NVFP4, MXFP4, *FP8_FORMATS, BF16)
}


def format_of(name: str, matrix: object) -> WeightFormat:
    """The first format that holds a matrix. Raises `TypeError`, with its name, if none does."""
    for weights in FORMATS.values():
        if weights.holds(matrix):
            return weights
    holders = alternatives(dict.fromkeys(weights.holder for weights in FORMATS.values()))
    got = matrix.dtype if isinstance(matrix, torch.Tensor) else type(matrix).__name__
    raise TypeError(f"{name} must be {holders}, got {got}")
