"""The weight formats, by name."""

from collections.abc import Mapping

import torch

from moe_gemm._checks import alternatives
from moe_gemm.formats.base import WeightFormat
from moe_gemm.formats.bf16 import BF16
from moe_gemm.formats.fp8 import FP8_FORMATS
from moe_gemm.formats.fp12 import FP12
from moe_gemm.formats.int4 import INT4_FORMATS
from moe_gemm.formats.mxfp4 import MXFP4
from moe_gemm.formats.nvfp4 import NVFP4

FORMATS: dict[str, WeightFormat] = {
    weights.name: weights for weights in (NVFP4, MXFP4, *INT4_FORMATS, *FP8_FORMATS, FP12, BF16)
}
MAIN_FORMATS = {name: weights for name, weights in FORMATS.items() if not weights.is_variant}
"""The formats that a command goes through by default, in which `int4` stands for its variants."""


def format_of(name: str, matrix: object) -> WeightFormat:
    """The first format that holds a matrix. Raises `TypeError`, with its name, if none does."""
    for weights in FORMATS.values():
        if weights.holds(matrix):
            return weights
    holders = alternatives(dict.fromkeys(weights.holder for weights in FORMATS.values()))
    got = matrix.dtype if isinstance(matrix, torch.Tensor) else type(matrix).__name__
    raise TypeError(f"{name} must be {holders}, got {got}")


def common_format(matrices: Mapping[str, object]) -> WeightFormat:
    """The first format that holds all of a layer's matrices, or else the one that holds `up`.

    A narrow matrix alone may fit several: with a K of 128, one scale is a row's and a group's.
    """
    given = [matrix for matrix in matrices.values() if matrix is not None]
    fitting = (weights for weights in FORMATS.values() if all(map(weights.holds, given)))
    own = format_of("up", matrices["up"])
    return next(fitting, own)
