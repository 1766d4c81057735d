"""The form in which W4A4's FC1 leaves its output."""

import torch
from typing_extensions import override

from moe_gemm.backends.cutedsl.placement import HiddenLayout, RowPlaces
from moe_gemm.backends.scratch import max_rows
from moe_gemm.backends.sm120.kernels.spec import (
    GROUP_CHUNK_BYTES,
    GROUP_CODE_BYTES,
    ROW_CODE_BYTES,
    ROW_SCALE_BYTES,
    WarpW4A4Spec,
)
from moe_gemm.formats.geometry import CHUNK_K, ROW_GROUP, cdiv
from moe_gemm.formats.nvfp4 import BLOCK, NVFP4Tensor
from moe_gemm.ops.moe import Problem


class CodeChunks(HiddenLayout):
    """In NVFP4. A tile is chunks of row groups, as `kernels.w4a4.layout` lays them out."""

    @override
    def size(self, problem: Problem, tokens: int) -> int:
        chunks = cdiv(problem.intermediate, CHUNK_K)
        return chunks * max_rows(problem, tokens) * WarpW4A4Spec.chunk_row_bytes

    @override
    def read(self, buffer: torch.Tensor, places: RowPlaces, width: int) -> torch.Tensor:
        byte, block = (torch.arange(width // each, device=buffer.device) for each in (2, BLOCK))
        row = places.row[:, None] % ROW_GROUP

        def group_start(chunk: torch.Tensor) -> torch.Tensor:
            before = places.first_row * cdiv(width, CHUNK_K) + places.row
            rows = before[:, None] + chunk * places.padded_rows[:, None]
            return rows // ROW_GROUP * GROUP_CHUNK_BYTES

        in_row = byte % ROW_CODE_BYTES ^ row // 4 * 16
        codes = buffer[group_start(byte // ROW_CODE_BYTES) + row * ROW_CODE_BYTES + in_row]
        in_group = GROUP_CODE_BYTES + row * ROW_SCALE_BYTES + block % ROW_SCALE_BYTES
        scales = buffer[group_start(block // ROW_SCALE_BYTES) + in_group]
        one = torch.ones((), dtype=torch.float32, device=buffer.device)
        return NVFP4Tensor(codes, scales.view(torch.float8_e4m3fn), one).dequantize()
