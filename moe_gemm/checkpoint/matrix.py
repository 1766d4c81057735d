"""Reads one weight matrix, or a rank's part of it, and checks the values."""

import math
from dataclasses import dataclass

import torch

from moe_gemm.checkpoint.files import CheckpointError
from moe_gemm.checkpoint.projection import BLOCK_SCALES, FLOAT_DTYPES, Projection
from moe_gemm.formats.nvfp4 import BLOCK, MAX_SCALE_BYTE, NVFP4Tensor, quantize_nvfp4


@dataclass(frozen=True)
class Matrix:
    """One `[N, K]` matrix within a projection's tensors.

    Attributes:
        expert: Its place, if the tensors are stacked.
        half: 0 for gate and 1 for up, if the tensors hold both.
        is_interleaved: Whether the halves' rows alternate, or one half follows the other.
    """

    projection: Projection
    expert: int | None = None
    half: int | None = None
    is_interleaved: bool = False

    @property
    def name(self) -> str:
        """Of the tensor with the weights."""
        return self.projection.name(self.projection.scheme.codes)

    @property
    def shape(self) -> tuple[int, int]:
        """N and K."""
        *_, rows, columns = self.projection.layout.shape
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

    def read(self, rows: range, columns: range, device: torch.device) -> NVFP4Tensor:
        """A part whose columns start and end on block edges. Float weights are quantised."""
        if self.projection.is_quantized:
            return NVFP4Tensor(
                self._read(self.name, rows, _coarser(columns, 2)),
                self.block_scales(rows, columns),
                torch.tensor(self.global_scale(), dtype=torch.float32, device="cpu"),
            ).to(device)
        # The global scale comes from the whole matrix, so that no split changes a value.
        whole = quantize_nvfp4(self.floats(*self.spans, device))
        return NVFP4Tensor(
            whole.codes[_as_slice(rows), _as_slice(_coarser(columns, 2))],
            whole.block_scales[_as_slice(rows), _as_slice(_coarser(columns, BLOCK))],
            whole.global_scale,
        )

    def floats(self, rows: range, columns: range, device: torch.device) -> torch.Tensor:
        """A part of an unquantised matrix."""
        weights = self._read(self.name, rows, columns).to(device)
        # A NaN shows in both extremes, and these need no second matrix.
        if not (weights.amin().isfinite() and weights.amax().isfinite()):
            raise CheckpointError(f"{self._label(self.name)} has NaN or infinite values")
        return weights

    def block_scales(self, rows: range, columns: range) -> torch.Tensor:
        """Those of a part."""
        name, blocks = self.projection.name(BLOCK_SCALES), _coarser(columns, BLOCK)
        scales = self._read(name, rows, blocks)
        scale_bytes = scales.view(torch.uint8)
        if int(scale_bytes.amax()) > MAX_SCALE_BYTE:
            row, block = (scale_bytes > MAX_SCALE_BYTE).nonzero()[0].tolist()
            raise CheckpointError(
                f"{self._label(name)} must be neither negative nor NaN, got "
                f"{float(scales[row, block])} for output {self._stored(rows)[row]}, "
                f"block {blocks[block]}"
            )
        return scales

    def global_scale(self) -> float:
        """The weights', as a multiplier."""
        return self._scale(self.projection.scheme.global_scale)

    def input_scale(self) -> float:
        """The calibrated scale of the activations, as a multiplier."""
        return self._scale(self.projection.scheme.input_scale)

    def bias(self, rows: range) -> torch.Tensor:
        """Of some outputs, in float32."""
        name, files = self.projection.name("bias"), self.projection.files
        header, expected = files.header(name), self.projection.layout.shape[:-1]
        if header.dtype not in FLOAT_DTYPES or header.shape != expected:
            raise CheckpointError(
                f"{name} must be floats of shape {list(expected)}, "
                f"got {header.dtype} {list(header.shape)}"
            )
        bias = files.read(name, *self._place, self._stored(rows)).to(torch.float32, copy=True)
        if not bias.isfinite().all():
            raise CheckpointError(f"{self._label(name)} has NaN or infinite values")
        return bias

    @property
    def _place(self) -> tuple[int, ...]:
        return () if self.expert is None else (self.expert,)

    def _label(self, name: str) -> str:
        return name if self.expert is None else f"{name}[{self.expert}]"

    def _stored(self, rows: range) -> range:
        if self.half is None:
            return rows
        count = self.shape[0]
        if self.is_interleaved:
            return range(self.half, 2 * count, 2)[_as_slice(rows)]
        return range(self.half * count, (self.half + 1) * count)[_as_slice(rows)]

    def _read(self, name: str, rows: range, columns: range) -> torch.Tensor:
        files = self.projection.files
        if self.projection.layout.is_input_major:
            return files.read(name, *self._place, columns, self._stored(rows)).T
        return files.read(name, *self._place, self._stored(rows), columns)

    def _scale(self, part: str) -> float:
        name = self.projection.name(part)
        stored = self._own_value(name)
        scale = float(1 / stored if self.projection.scheme.stores_reciprocals else stored)
        if not 0 < scale < math.inf:
            raise CheckpointError(
                f"{self._label(name)} must be positive and finite, got {float(stored)}"
            )
        return scale

    def _own_value(self, name: str) -> torch.Tensor:
        """A scale may be shared by all, or be one per expert, or one per expert and half."""
        files = self.projection.files
        dtype, shape = files.header(name)
        if dtype not in (*FLOAT_DTYPES, "F64"):
            raise CheckpointError(f"{name} must hold floats, got {dtype}")
        values = files.read(name).float()
        if self.expert is not None and shape[:1] == (self.projection.experts,):
            values = values[self.expert]
        if values.numel() == 1:
            return values.reshape(())
        if values.numel() == 2 and self.half is not None:
            return values.flatten()[self.half]
        raise CheckpointError(f"{name} must have one value per matrix, got shape {list(shape)}")


def _coarser(columns: range, factor: int) -> range:
    return range(columns.start // factor, columns.stop // factor)


def _as_slice(span: range) -> slice:
    return slice(span.start, span.stop)
