"""What NVFP4 and MXFP4 share: two codes to a byte, and a byte of scale for each block of them."""

from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar

import torch
from typing_extensions import override

from moe_gemm.checkpoint.files import CheckpointError
from moe_gemm.checkpoint.readers.base import Layout, Reader, coarser


class FP4Reader(Reader):
    """Any byte is a valid pair of codes, so only the scales can be faulty."""

    block: ClassVar[int]
    largest_scale_byte: ClassVar[int]
    scale_rule: ClassVar[str]
    """What the bytes up to the largest mean."""

    @property
    @abstractmethod
    def _scale_part(self) -> str: ...

    def _layout_of(self, rows: int, byte_columns: int) -> Layout:
        """Only stacks come input-major, and the scales' shape tells."""
        part, block_bytes = self._scale_part, self.block // 2
        scales = self.projection.header(part).shape
        if self._stack and scales == (*self._stack, rows / block_bytes, byte_columns):
            return Layout(byte_columns, 2 * rows, True)
        if scales != (*self._stack, rows, byte_columns / block_bytes):
            raise CheckpointError(
                f"{self.projection.name(part)} has shape {list(scales)}, which is not one scale "
                f"per {self.block} values of {self.name}, "
                f"{[*self._stack, rows, byte_columns]} bytes"
            )
        return Layout(rows, 2 * byte_columns)

    def _codes(self, rows: range, columns: range) -> torch.Tensor:
        return self._read(self.projection.codes, rows, coarser(columns, 2)).view(torch.uint8)

    def _block_scales(self, rows: range, columns: range) -> torch.Tensor:
        blocks = coarser(columns, self.block)
        scales = self._read(self._scale_part, rows, blocks)
        scale_bytes = scales.view(torch.uint8)
        if int(scale_bytes.amax()) > self.largest_scale_byte:
            row, block = (scale_bytes > self.largest_scale_byte).nonzero()[0].tolist()
            raise CheckpointError(
                f"{self._label(self._scale_part)} must be {self.scale_rule}, got "
                f"{float(scales[row, block])} for output {self._stored_rows(rows)[row]}, "
                f"block {blocks[block]}"
            )
        return scales

    @override
    def checks(self) -> list[Callable[[], object]]:
        return [lambda: self._block_scales(*self.spans)]
