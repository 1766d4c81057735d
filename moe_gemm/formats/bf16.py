"""Plain bfloat16 weights."""

from collections.abc import Iterable

import torch
from typing_extensions import override

from moe_gemm.formats.base import Allocator, WeightFormat


class BF16Format(WeightFormat):
    """A matrix is a bfloat16 tensor."""

    name, title, holder = "bf16", "bfloat16", "a bfloat16 tensor"
    part_names = ("weight",)
    bytes_per_weight = 2.0
    precisions = auto_precisions = ("bf16",)
    needs_bfloat16 = True

    @override
    def holds(self, matrix: object) -> bool:
        return isinstance(matrix, torch.Tensor) and matrix.dtype == torch.bfloat16

    @override
    def from_parts(self, parts: Iterable[torch.Tensor]) -> torch.Tensor:
        (weight,) = parts
        return weight

    @override
    def blank(self, shape: tuple[int, ...], allocate: Allocator) -> torch.Tensor:
        return allocate(shape, dtype=torch.bfloat16)

    @override
    def quantize(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().bfloat16()

    @override
    def random(self, shape: tuple[int, int, int], generator: torch.Generator) -> torch.Tensor:
        values = torch.empty(shape, dtype=torch.bfloat16, device=generator.device)
        return values.normal_(0, shape[2] ** -0.5, generator=generator)


BF16 = BF16Format()
