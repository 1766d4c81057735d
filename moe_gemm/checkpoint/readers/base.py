"""What every format's reader provides, and how one matrix is found within its tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from moe_gemm.checkpoint.files import CheckpointError
from moe_gemm.checkpoint.projection import Projection, is_unused
from moe_gemm.formats.base import Matrix, WeightFormat, values_of

FLOAT_DTYPES = ("BF16", "F16", "F32")


class Layout(NamedTuple):
    """A projection's logical N and K, and whether it is stored with those axes swapped."""

    rows: int
    columns: int
    is_input_major: bool = False


@dataclass(frozen=True)
class Reader(ABC):
    """One `[N, K]` matrix within a projection's tensors.

    Attributes:
        expert: Its place, if the tensors are stacked.
        half: 0 for gate and 1 for up, if the tensors hold both.
    """

    projection: Projection
    expert: int | None = None
    half: int | None = None

    @staticmethod
    @abstractmethod
    def claims(projection: Projection) -> bool:
        """Whether the tensors are meant to be in this format, even if they are faulty."""

    @property
    @abstractmethod
    def title(self) -> str:
        """The format as it is stored, for messages."""

    @property
    @abstractmethod
    def format(self) -> WeightFormat | None:
        """What `read` returns, or None if no layer can hold the matrix as it is."""

    @abstractmethod
    def _check_headers(self) -> Layout:
        """Raises for all that the headers can show."""

    @abstractmethod
    def read(self, rows: range, columns: range) -> Matrix:
        """A part that starts and ends on the edges of scale blocks, on the CPU and checked."""

    def read_exactly(self, weights: WeightFormat, rows: range, columns: range) -> Matrix | None:
        """A part in some format, or None if that would take rounding."""
        return self.read(rows, columns) if weights == self.format else None

    def values(self, device: torch.device) -> torch.Tensor:
        """The whole matrix, as exact floats."""
        return values_of(self.read(*self.spans).to(device))

    def checks(self) -> list[Callable[[], object]]:
        """Calls that raise whatever `values` would, one fault each. They read little."""
        return [lambda: self.read(*self.spans)]

    @property
    def has_input_scale(self) -> bool:
        """Whether it was calibrated for W4A4."""
        return False

    def input_scale(self) -> float:
        """The calibrated global scale of its NVFP4 input, as a multiplier."""
        raise CheckpointError(f"{self.name} is {self.title}, so it has no NVFP4 input scale")

    @cached_property
    def layout(self) -> Layout:
        """The projection's sizes and axes. The first use checks its headers."""
        return self._check_headers()

    @property
    def name(self) -> str:
        """The name of the tensor with the weights."""
        return self.projection.name(self.projection.codes)

    @property
    def shape(self) -> tuple[int, int]:
        """The matrix's rows and columns, N and K."""
        rows, columns, _ = self.layout
        if self.half is None:
            return rows, columns
        if rows % 2:
            raise CheckpointError(f"{self.name} has {rows} outputs, so not a gate and an up half")
        return rows // 2, columns

    @property
    def spans(self) -> tuple[range, range]:
        """All rows and all columns."""
        rows, columns = self.shape
        return range(rows), range(columns)

    def bias(self, rows: range) -> torch.Tensor:
        """Reads the bias of some outputs, as float32."""
        header, expected = self.projection.header("bias"), (*self._stack, self.layout.rows)
        if header.dtype not in FLOAT_DTYPES or header.shape != expected:
            raise CheckpointError(
                f"{self.projection.name('bias')} must be floats of shape {list(expected)}, "
                f"got {header.dtype} {list(header.shape)}"
            )
        stored = self.projection.read("bias", self.expert, self._stored_rows(rows))
        return self._finite("bias", stored.to(torch.float32, copy=True))

    @property
    def _stack(self) -> tuple[int, ...]:
        return () if self.projection.experts is None else (self.projection.experts,)

    def _matrix_shape(
        self, part: str, axes: tuple[str, ...] = ("rows", "columns")
    ) -> tuple[int, ...]:
        """A tensor's shape after the experts' axis."""
        shape, stack = self.projection.header(part).shape, self._stack
        if len(shape) != len(stack) + len(axes) or shape[: len(stack)] != stack or 0 in shape:
            expected = ", ".join([*map(str, stack), *axes])
            name = self.projection.name(part)
            raise CheckpointError(f"{name} must have shape [{expected}], got {list(shape)}")
        return shape[len(stack) :]

    def _refuse_other_parts(self, own: Collection[str]) -> None:
        for part, name in self.projection.parts.items():
            if part in (*own, self.projection.codes, "bias") or is_unused(part):
                continue
            # Symmetric exports may still write their zero points.
            if part != "weight_zero_point" or self.projection.files.read(name).float().any():
                raise CheckpointError(
                    f"{name} is not part of {self.title}, and ignoring it could change the result"
                )

    def _label(self, part: str) -> str:
        name = self.projection.name(part)
        return name if self.expert is None else f"{name}[{self.expert}]"

    def _finite(self, part: str, values: torch.Tensor) -> torch.Tensor:
        # A NaN shows in both extremes, and these need no second matrix.
        if not (values.amin().isfinite() and values.amax().isfinite()):
            raise CheckpointError(f"{self._label(part)} has NaN or infinite values")
        return values

    def _stored_rows(self, rows: range) -> range:
        if self.half is None:
            return rows
        count = self.shape[0]
        if self.projection.is_interleaved:
            return range(self.half, 2 * count, 2)[rows.start : rows.stop]
        return range(self.half * count, (self.half + 1) * count)[rows.start : rows.stop]

    def _read(self, part: str, rows: range, columns: range) -> torch.Tensor:
        """Reads a piece of a tensor that has a row for each of the projection's."""
        if self.layout.is_input_major:
            return self.projection.read(part, self.expert, columns, self._stored_rows(rows)).T
        return self.projection.read(part, self.expert, self._stored_rows(rows), columns)

    def _own_value(self, part: str) -> torch.Tensor:
        """A scale may be shared by all, or be one per expert, or one per expert and half."""
        name, (dtype, shape) = self.projection.name(part), self.projection.header(part)
        if dtype not in (*FLOAT_DTYPES, "F64"):
            raise CheckpointError(f"{name} must hold floats, got {dtype}")
        values = self.projection.files.read(name).float()
        if self.expert is not None and shape[:1] == self._stack:
            values = values[self.expert]
        if values.numel() == 1:
            return values.reshape(())
        if values.numel() == 2 and self.half is not None:
            return values.flatten()[self.half]
        raise CheckpointError(f"{name} must have one value per matrix, got shape {list(shape)}")


def coarser(span: range, factor: int) -> range:
    """The blocks of `factor` that a span touches."""
    return range(span.start // factor, (span.stop - 1) // factor + 1)
