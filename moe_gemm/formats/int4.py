"""The INT4 formats: 4-bit integers, with a scale and perhaps a zero point for each group of K."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from typing_extensions import override

from moe_gemm._checks import FLOAT_DTYPES, alternatives, check_int, check_tensor
from moe_gemm.formats import nibbles
from moe_gemm.formats.base import (
    Allocator,
    Matrix,
    QuantizedTensor,
    WeightFormat,
    check_elements,
    check_quantizable,
)
from moe_gemm.formats.geometry import INT4_LAYOUTS, INT4Layout

GROUP_SIZES = (32, 64, 128)
K_MULTIPLE = 16
MAX_CODE = 15
USUAL_ZERO_POINT = 8
SCALE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
SCALE_LIMIT = 2.0**32
"""Kernels multiply a scale by 2^96, which must stay finite."""


@dataclass(frozen=True, eq=False)
class INT4Tensor(QuantizedTensor):
    """Matrices whose values are `(code - zero_point) * scale`.

    Attributes:
        codes: uint8 `[..., N, K/2]`, the even element in the low four bits.
        scales: bfloat16, float16 or float32 `[..., N, K/g]`, where the group size g is 32, 64, 128
            or K. A scale may be negative or zero.
        zero_points: uint8 from 0 to 15, in the scales' shape. Without them, the zero point is 8.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    zero_points: torch.Tensor | None = None

    def __post_init__(self) -> None:
        check_tensor("codes", self.codes, (torch.uint8,))
        if self.codes.ndim < 2 or self.codes.shape[-1] % (K_MULTIPLE // 2):
            raise ValueError(
                f"codes must be [..., N, K/2] with K a multiple of {K_MULTIPLE}, "
                f"got shape {list(self.codes.shape)}"
            )
        check_tensor("scales", self.scales, SCALE_DTYPES, None, self.device)
        *rows, width = self.shape
        counts = [width // size for size in GROUP_SIZES if width % size == 0]
        shapes = [[*rows, count] for count in dict.fromkeys([*counts, 1])]
        if list(self.scales.shape) not in shapes:
            raise ValueError(
                f"scales must have shape {alternatives(shapes)}, for groups of 32, 64, 128 or all "
                f"{width} of a row's weights, got {list(self.scales.shape)}"
            )
        if self.zero_points is not None:
            shape = self.scales.shape
            check_tensor("zero_points", self.zero_points, (torch.uint8,), shape, self.device)

    @property
    @override
    def shape(self) -> torch.Size:
        return torch.Size((*self.codes.shape[:-1], 2 * self.codes.shape[-1]))

    @property
    def group_size(self) -> int:
        """The number of consecutive weights that share a scale."""
        return self.shape[-1] // self.scales.shape[-1]

    @override
    def dequantize(self) -> torch.Tensor:
        groups = nibbles.split(self.codes).reshape(*self.scales.shape, self.group_size).float()
        groups -= USUAL_ZERO_POINT if self.zero_points is None else self.zero_points[..., None]
        return groups.mul_(self.scales[..., None]).reshape(self.shape)


def _rounded_up(scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    nearest = scales.to(dtype)
    return nearest.where(nearest >= scales, nearest.nextafter(torch.full_like(nearest, torch.inf)))


class INT4Format(WeightFormat):
    """A matrix is an `INT4Tensor` with one group size and dtype of scales, and zero points or none.

    Each combination is a format with its own name, since it has its own bytes to read and decode.

    Args:
        layout: Its group size is 0 for one scale in each row.
    """

    holder = "an INT4Tensor (see quantize_int4)"
    precisions = auto_precisions = ("w4a16",)
    needs_bfloat16, decodes_exactly = True, False

    def __init__(self, layout: INT4Layout) -> None:
        self.layout, self.name = layout, layout.name
        self.scale_dtype: torch.dtype = getattr(torch, layout.scale_dtype)
        size, has_zero_points = layout.group_size, layout.has_zero_points
        groups = f"groups of {size}" if size else "a group for each row"
        self.title = (
            f"INT4 ({groups}, {layout.scale_dtype} scales{', zero points' * has_zero_points})"
        )
        self.is_variant = self.name != "int4"
        self.part_names = INT4Tensor.__match_args__[: 2 + has_zero_points]
        self.optional_parts = INT4Tensor.__match_args__[2 + has_zero_points :]
        group_bytes = self.scale_dtype.itemsize + has_zero_points
        self.bytes_per_weight = 1 / 2 + (group_bytes / size if size else 0)
        self.size_multiple = self.shard_multiple = size or K_MULTIPLE

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.layout,)

    @override
    def holds(self, matrix: object) -> bool:
        return (
            isinstance(matrix, INT4Tensor)
            and matrix.scales.dtype == self.scale_dtype
            and (matrix.zero_points is not None) == self.layout.has_zero_points
            and matrix.group_size == (self.layout.group_size or matrix.shape[-1])
        )

    @override
    def from_parts(self, parts: Iterable[torch.Tensor]) -> INT4Tensor:
        return INT4Tensor(*parts)

    @override
    def blank(self, shape: tuple[int, ...], allocate: Allocator) -> INT4Tensor:
        *rows, width = shape
        groups = *rows, width // (self.layout.group_size or width)
        return INT4Tensor(
            allocate((*rows, width // 2), dtype=torch.uint8),
            allocate(groups, dtype=self.scale_dtype),
            allocate(groups, dtype=torch.uint8) if self.layout.has_zero_points else None,
        )

    def _quantize_matrix(self, matrix: torch.Tensor) -> INT4Tensor:
        groups = matrix.float().unflatten(-1, (-1, self.layout.group_size or matrix.shape[-1]))
        below, above = groups.amin(-1).clamp(max=0).abs(), groups.amax(-1).clamp(min=0)
        # These are the least scales that leave every weight within half a step of a code.
        if self.layout.has_zero_points:
            least = (above + below) * (1 / MAX_CODE)
        else:
            least = torch.maximum(below * (1 / 8.5), above * (1 / 7.5))
        scales = _rounded_up(least, self.scale_dtype)
        steps = scales.float().where(scales > 0, 1.0)
        zero_points = (below / steps).round() if self.layout.has_zero_points else None
        codes = (groups / steps[..., None]).round_()
        codes += USUAL_ZERO_POINT if zero_points is None else zero_points[..., None]
        return INT4Tensor(
            nibbles.join(codes.clamp_(0, MAX_CODE).byte().flatten(-2)),
            scales,
            None if zero_points is None else zero_points.byte(),
        )

    @override
    def quantize(self, tensor: torch.Tensor) -> INT4Tensor:
        check_quantizable(tensor, self.size_multiple)
        return self._quantize_each(tensor, self._quantize_matrix)

    @override
    def finer(self) -> list[WeightFormat]:
        sizes = (size for size in reversed(GROUP_SIZES) if size < self.layout.group_size)
        return [INT4Format(self.layout._replace(group_size=size)) for size in sizes]

    @override
    def validate(self, name: str, matrix: Matrix) -> None:
        assert isinstance(matrix, INT4Tensor)
        scales, zero_points = matrix.scales, matrix.zero_points
        is_sound = scales.abs() < SCALE_LIMIT
        check_elements(f"{name}.scales", scales, is_sound, "finite, and below 2^32 in magnitude")
        if zero_points is not None:
            is_sound = zero_points <= MAX_CODE
            check_elements(f"{name}.zero_points", zero_points, is_sound, f"from 0 to {MAX_CODE}")


INT4_FORMATS = tuple(map(INT4Format, INT4_LAYOUTS))
INT4 = INT4_FORMATS[0]


def int4_format(
    group_size: int | None, has_zero_points: bool = False, scale_dtype: torch.dtype = torch.bfloat16
) -> INT4Format:
    """The format of such matrices. A group size of None stands for one scale in each row."""
    dtype = str(scale_dtype).removeprefix("torch.")
    layout = INT4Layout(group_size or 0, has_zero_points, dtype)
    if layout not in INT4_LAYOUTS:
        raise ValueError(
            "INT4 has groups of 32, 64, 128 or a whole row, with bfloat16, float16 or float32 "
            f"scales, got groups of {group_size} with {dtype} scales"
        )
    return INT4Format(layout)


def quantize_int4(tensor: torch.Tensor, group_size: int = 32) -> INT4Tensor:
    """Rounds `[..., N, K]` to the nearest codes, under bfloat16 scales and without zero points.

    `group_size` is 32, 64, 128 or K.
    """
    check_tensor("tensor", tensor, FLOAT_DTYPES)
    group_size = check_int("group_size", group_size, 1)
    is_whole_row = tensor.shape[-1:] == (group_size,)
    return int4_format(None if is_whole_row else group_size).quantize(tensor)
