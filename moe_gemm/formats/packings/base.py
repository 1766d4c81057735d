"""A packing is the order in which kernels read a format's bytes. It belongs to no family."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
from torch.nn.functional import pad

from moe_gemm.formats.base import Matrix
from moe_gemm.formats.geometry import PANEL_ROWS, UNIT_ROWS, cdiv

M = TypeVar("M", bound=Matrix)


class Packed(NamedTuple):
    """The matrices of one GEMM, for some experts. Both tensors start with the expert."""

    data: torch.Tensor
    scales: torch.Tensor
    """The scales are float32, and what they mean is up to the packing."""


class Packing(ABC, Generic[M]):
    """Packs one GEMM's `count` matrices, each `[experts, rows, width]`: gate and up, or one."""

    dtype: torch.dtype = torch.uint8
    gate_run: int = UNIT_ROWS // 2
    """FC1 alternates this many rows of gate and of up, so that one thread gets both."""

    @abstractmethod
    def shapes(self, count: int, rows: int, width: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns the shapes of one expert's data and scales."""

    @abstractmethod
    def pack(self, matrices: Sequence[M]) -> Packed:
        """Packs the matrices, and fills the padding with zeros."""

    @abstractmethod
    def unpack(self, packed: Packed, count: int, rows: int, width: int) -> list[Matrix]:
        """Returns matrices with exactly the values that were packed."""

    def validate(self, name: str, matrix: M) -> None:
        """Raises `ValueError` for values that it cannot hold. It runs before anything is packed."""

    def panels(self, count: int, rows: int) -> int:
        """How many panels an expert's matrices take."""
        return cdiv(count * rows, PANEL_ROWS)

    def interleave(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """Joins each matrix's `[experts, rows, ...]` into one tensor with the packed rows."""
        if len(parts) == 1:
            return parts[0]
        runs = [part.unflatten(1, (-1, self.gate_run)) for part in parts]
        return torch.stack(runs, 2).flatten(1, 3)

    def in_panels(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """Interleaves `[experts, rows, columns]`, and stacks the experts' whole panels."""
        rows = self.interleave(parts)
        missing = self.panels(len(parts), parts[0].shape[1]) * PANEL_ROWS - rows.shape[1]
        return (pad(rows, (0, 0, 0, missing)) if missing else rows).flatten(0, 1)

    def by_matrix(
        self, matrix: torch.Tensor, experts: int, count: int, rows: int
    ) -> list[torch.Tensor]:
        """The inverse of `in_panels`."""
        return self.deinterleave(matrix.unflatten(0, (experts, -1)), count, rows)

    def deinterleave(self, packed: torch.Tensor, count: int, rows: int) -> list[torch.Tensor]:
        """The inverse of `interleave`. Rows of padding are dropped."""
        packed = packed[:, : count * rows]
        if count == 1:
            return [packed]
        runs = packed.unflatten(1, (-1, count, self.gate_run))
        return [part.flatten(1, 2) for part in runs.unbind(2)]
