"""NVFP4, as ModelOpt, compressed-tensors and Quark write it."""

import math
from collections.abc import Callable

import torch
from typing_extensions import override

from moe_gemm.checkpoint.files import CheckpointError
from moe_gemm.checkpoint.projection import Projection
from moe_gemm.checkpoint.readers.base import Layout
from moe_gemm.checkpoint.readers.fp4 import FP4Reader
from moe_gemm.formats.base import WeightFormat
from moe_gemm.formats.nvfp4 import BLOCK, MAX_SCALE_BYTE, NVFP4, NVFP4Tensor

_GLOBAL_SCALES = ("weight_scale_2", "weight_global_scale")
_INPUT_SCALES = ("input_scale", "input_global_scale", "input_scale_2")
"""The names of ModelOpt, of compressed-tensors, which stores the reciprocal, and of Quark."""


class NVFP4Reader(FP4Reader):
    """Both producers write `config_groups`, so only the tensors' names tell them apart."""

    block, largest_scale_byte = BLOCK, MAX_SCALE_BYTE
    scale_rule = "neither negative nor NaN"

    @staticmethod
    @override
    def claims(projection: Projection) -> bool:
        return projection.header(projection.codes).dtype == "U8"

    @property
    def _is_compressed_tensors(self) -> bool:
        return self.projection.codes == "weight_packed"

    @property
    @override
    def title(self) -> str:
        return f"{'compressed-tensors' if self._is_compressed_tensors else 'ModelOpt'} NVFP4"

    @property
    @override
    def format(self) -> WeightFormat:
        return NVFP4

    @property
    @override
    def _scale_part(self) -> str:
        return "weight_scale"

    def _spelling(self, parts: tuple[str, ...]) -> str:
        """The producer's own name for a scale, unless only the other's is there."""
        own = parts[self._is_compressed_tensors]
        # Beside Quark's global scale, `input_scale` would be its block scales.
        return self.projection.first(*parts[2:], own, *parts) or own

    @override
    def _check_headers(self) -> Layout:
        shape = self._matrix_shape(self.projection.codes)
        if (dtype := self.projection.header(self._scale_part).dtype) != "F8_E4M3":
            kind = "MXFP4" if dtype in ("U8", "F8_E8M0") else "another format"
            name = self.projection.name(self._scale_part)
            raise CheckpointError(f"{name} is {dtype}, as in {kind}; NVFP4's is F8_E4M3")
        self._refuse_other_parts((self._scale_part, self._spelling(_GLOBAL_SCALES)))
        return self._layout_of(*shape)

    @override
    def read(self, rows: range, columns: range) -> NVFP4Tensor:
        return NVFP4Tensor(
            self._codes(rows, columns),
            self._block_scales(rows, columns),
            torch.tensor(self._multiplier(_GLOBAL_SCALES), dtype=torch.float32),
        )

    @override
    def checks(self) -> list[Callable[[], object]]:
        return [*super().checks(), lambda: self._multiplier(_GLOBAL_SCALES)]

    @property
    def _input_bits(self) -> int | None:
        """As stated. A config may speak only of the FP8 layers around NVFP4 experts."""
        scheme = self.projection.scheme
        return scheme.input_bits if scheme.bits == 4 else None

    @property
    @override
    def has_input_scale(self) -> bool:
        is_for_fp4 = self._input_bits in (None, 4)
        return is_for_fp4 and bool(self.projection.first(*_INPUT_SCALES))

    @override
    def input_scale(self) -> float:
        if self._input_bits == 8:
            raise CheckpointError(f"{self.name} was calibrated for FP8 inputs, and not NVFP4 ones")
        return self._multiplier(_INPUT_SCALES)

    def _multiplier(self, parts: tuple[str, ...]) -> float:
        part = self._spelling(parts)
        stored = self._own_value(part)
        scale = float(1 / stored if part == parts[1] else stored)
        if not 0 < scale < math.inf:
            raise CheckpointError(
                f"{self._label(part)} must be positive and finite, got {float(stored)}"
            )
        return scale
