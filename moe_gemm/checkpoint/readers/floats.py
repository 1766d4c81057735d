"""Weights that are not quantised."""

import torch
from typing_extensions import override

from moe_gemm.checkpoint.files import CheckpointError
from moe_gemm.checkpoint.projection import Projection
from moe_gemm.checkpoint.readers.base import FLOAT_DTYPES, Layout, Reader
from moe_gemm.formats.base import WeightFormat
from moe_gemm.formats.bf16 import BF16

_APPLIED_PARTS = ("weight_scale", "weight_zero_point")
"""Quark leaves the weights unrounded under NVFP4's two scales, so that export is refused."""


class FloatReader(Reader):
    """`read` rounds float16 and float32 to bfloat16, and `values` leaves them as they are."""

    @staticmethod
    @override
    def claims(projection: Projection) -> bool:
        return projection.header(projection.codes).dtype in FLOAT_DTYPES

    @property
    @override
    def title(self) -> str:
        return self.projection.header(self.projection.codes).dtype

    @property
    @override
    def format(self) -> WeightFormat:
        return BF16

    @override
    def _check_headers(self) -> Layout:
        # Simulated quantisation has applied its scales already, and saves them all the same.
        is_simulated = self.projection.scheme.is_simulated
        scale = self.projection.first("weight_scale", "weight_scale_inv", "scale_inv")
        if scale and not is_simulated:
            raise CheckpointError(
                f"{self.name} is {self.title}, not codes, and yet there is {self._label(scale)}"
            )
        self._refuse_other_parts(_APPLIED_PARTS if is_simulated else ())
        rows, columns = self._matrix_shape(self.projection.codes)
        return (
            Layout(columns, rows, True) if self.projection.is_input_major else Layout(rows, columns)
        )

    @override
    def read(self, rows: range, columns: range) -> torch.Tensor:
        part = self.projection.codes
        return self._finite(part, self._read(part, rows, columns).bfloat16())

    @override
    def values(self, device: torch.device) -> torch.Tensor:
        part = self.projection.codes
        return self._finite(part, self._read(part, *self.spans).to(device))
