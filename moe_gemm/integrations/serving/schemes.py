"""How engines store experts: `w13_*` parameters hold gate and up, and `w2_*` ones hold down."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from moe_gemm import FP8Tensor, MXFP4Tensor, NVFP4Tensor
from moe_gemm.checkpoint import int4
from moe_gemm.formats import nibbles
from moe_gemm.formats.base import WeightFormat
from moe_gemm.formats.int4 import GROUP_SIZES, INT4Tensor, int4_format
from moe_gemm.formats.precisions import PRECISIONS
from moe_gemm.formats.registry import FORMATS

FP8_BLOCK_SIZE = 128


@dataclass(frozen=True)
class Scheme:
    """One weight format under one producer's parameter names.

    Attributes:
        weights: The format's name, as `FusedMoE.unsupported` takes it.
        parts: The parameters of a matrix, without `w13_` or `w2_`.
        matrix: Makes our tensor from one matrix's share of each part. A scalar is `[L, 1]`.
        bulky_count: How many of the first parts grow with a matrix's rows and its columns.
        scale_rows: How many rows share a row of scales, unless one scale serves the whole matrix.
        packs_rows: Whether some part holds several rows in each of its elements.
        is_transposed: Whether the parameters have the rows last. `matrix` gets them first.
        restore_codes: Turns our codes back into the first part, if that takes more than a view.
        scale_dtype: The checkpoint's for the second part, where an engine would round it.
        is_weight_only: Whether the checkpoint asks for 16-bit activations.
        input_scale: The parameter with the inputs' calibrated scales, which only W4A4 reads.
        inverts_input_scale: Whether that holds reciprocals.
    """

    weights: str
    parts: tuple[str, ...]
    matrix: Callable[..., Any]
    bulky_count: int = 1
    scale_rows: int = 1
    packs_rows: bool = False
    is_transposed: bool = False
    restore_codes: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.detach
    scale_dtype: torch.dtype | None = None
    is_weight_only: bool = False
    input_scale: str = "input_scale"
    inverts_input_scale: bool = False

    @property
    def format(self) -> WeightFormat:
        """The format in which the checkpoint holds the weights."""
        return FORMATS[self.weights]

    @property
    def bulky_parts(self) -> tuple[str, ...]:
        """The parts that take nearly all the memory."""
        return self.parts[: self.bulky_count]

    @property
    def is_quantized(self) -> bool:
        """Whether the weights come with scales, and not as plain floats."""
        return len(self.parts) > 1

    @property
    def can_be_calibrated(self) -> bool:
        """Whether the format has a precision that reads the checkpoint's input scales."""
        return any(PRECISIONS[name].inputs.is_calibrated for name in self.format.precisions)


def _nvfp4(codes: torch.Tensor, scales: torch.Tensor, multiplier: torch.Tensor) -> NVFP4Tensor:
    return NVFP4Tensor(codes, scales, multiplier[:, 0])


def _nvfp4_divided(codes: torch.Tensor, scales: torch.Tensor, divisor: torch.Tensor) -> NVFP4Tensor:
    return _nvfp4(codes, scales, 1 / divisor)


def _fp8_tensor(codes: torch.Tensor, multiplier: torch.Tensor) -> FP8Tensor:
    return FP8Tensor(codes, multiplier[:, :, None])


def _mxfp4_signed(codes: torch.Tensor, powers_of_two: torch.Tensor) -> MXFP4Tensor:
    return MXFP4Tensor(codes.view(torch.uint8), powers_of_two.to(torch.float8_e8m0fnu))


BF16 = Scheme("bf16", ("weight",), torch.Tensor.detach)
NVFP4_MODELOPT = Scheme(
    "nvfp4", ("weight", "weight_scale", "weight_scale_2"), _nvfp4, bulky_count=2
)
NVFP4_COMPRESSED = Scheme(
    "nvfp4",
    ("weight_packed", "weight_scale", "weight_global_scale"),
    _nvfp4_divided,
    bulky_count=2,
    input_scale="input_global_scale",
    inverts_input_scale=True,
)
FP8_BLOCK = Scheme("fp8", ("weight", "weight_scale_inv"), FP8Tensor, scale_rows=FP8_BLOCK_SIZE)
FP8_BLOCK_COMPRESSED = replace(FP8_BLOCK, parts=("weight", "weight_scale"))
FP8_CHANNEL = Scheme("fp8_channel", ("weight", "weight_scale"), FP8Tensor)
FP8_TENSOR = Scheme("fp8_tensor", ("weight", "weight_scale"), _fp8_tensor)
MXFP4 = Scheme("mxfp4", ("weight", "weight_scale"), MXFP4Tensor, bulky_count=2)
MXFP4_COMPRESSED = replace(
    MXFP4, parts=("weight_packed", "weight_scale"), input_scale="input_global_scale"
)
MXFP4_UNDER_FP8_NAMES = replace(MXFP4, parts=("weight", "weight_scale_inv"), matrix=_mxfp4_signed)


def fp8(block: Sequence[int] | None) -> Scheme | None:
    """The scheme of a checkpoint whose `quant_method` is `fp8`, if we know its blocks' size."""
    if block is None:
        return FP8_TENSOR
    return FP8_BLOCK if list(block) == [FP8_BLOCK_SIZE] * 2 else None


def fp8_compressed(weights: Any, inputs: Any) -> Scheme | None:
    """The scheme for compressed-tensors' `QuantizationArgs`. Weight-only FP8 has no `inputs`."""
    if weights.strategy == "block":
        scheme = fp8(weights.block_structure) and FP8_BLOCK_COMPRESSED
    else:
        scheme = FP8_CHANNEL if weights.strategy == "channel" else FP8_TENSOR
    return scheme and replace(scheme, is_weight_only=inputs is None)


def _int4(
    group_size: int | None,
    parts: tuple[str, ...],
    matrix: Callable[..., INT4Tensor],
    scale_dtype: torch.dtype,
    **fields: Any,
) -> Scheme | None:
    """A third part holds zero points. The tools' group size for a whole row is -1 or None."""
    size, has_zero_points = None if group_size == -1 else group_size, len(parts) == 3
    if size not in (*GROUP_SIZES, None):
        return None
    name = int4_format(size, has_zero_points, scale_dtype).name
    scheme = Scheme(name, parts, matrix, 2, packs_rows=has_zero_points, scale_dtype=scale_dtype)
    return replace(scheme, **fields)


def int4_compressed(weights: Any, dtype: torch.dtype) -> Scheme | None:
    """The scheme for compressed-tensors' `QuantizationArgs` of integers, in a model of a dtype."""
    parts = ("weight_packed", "weight_scale", "weight_zero_point")[: 3 - weights.symmetric]
    is_int4 = weights.num_bits == 4 and weights.type == "int"
    return (
        _int4(weights.group_size, parts, int4.from_compressed_tensors, dtype) if is_int4 else None
    )


def _gptq(qweight: torch.Tensor, scales: torch.Tensor) -> INT4Tensor:
    return int4.from_gptq(qweight.mT, scales.mT, None, is_v2=False)


def int4_gptq(config: Any) -> Scheme | None:
    """The scheme of symmetric GPTQ without act-order, which is all that the engines load."""
    if config.weight_bits != 4 or not config.is_sym or config.desc_act:
        return None
    return _int4(config.group_size, ("qweight", "scales"), _gptq, torch.float16, is_transposed=True)


def _awq(*parts: torch.Tensor) -> INT4Tensor:
    qweight, scales, *qzeros = (part.mT for part in parts)
    return int4.from_awq(qweight, scales, qzeros[0] if qzeros else None)


def _awq_words(codes: torch.Tensor) -> torch.Tensor:
    """An AWQ word holds the even ones of eight rows, and then the odd ones."""
    rows = nibbles.split(codes).mT.unflatten(-1, (-1, 4, 2)).mT.flatten(-3)
    return nibbles.join(rows).contiguous().view(torch.int32).mT


def int4_awq(group_size: int, has_zero_points: bool) -> Scheme | None:
    """The scheme of AWQ's usual layout, which it calls GEMM."""
    parts = ("qweight", "scales", "qzeros")[: 2 + has_zero_points]
    layout = {"is_transposed": True, "packs_rows": True, "restore_codes": _awq_words}
    return _int4(group_size, parts, _awq, torch.float16, **layout)
