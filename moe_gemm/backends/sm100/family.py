"""Blackwell's family."""

from collections.abc import Sequence
from types import MappingProxyType

import torch
from typing_extensions import override

from moe_gemm.backends.base import Tiling
from moe_gemm.backends.cutedsl.family import CuteFamily
from moe_gemm.backends.cutedsl.pipeline import Dataflow
from moe_gemm.backends.cutedsl.placement import HiddenLayout, RowPlaces
from moe_gemm.backends.cutedsl.prologue import NVFP4Prologue
from moe_gemm.backends.cutedsl.split_k import partials_bytes
from moe_gemm.backends.scratch import max_rows, max_tiles
from moe_gemm.backends.sm100.tactics import TILINGS
from moe_gemm.formats.geometry import CHUNK_ROW_BYTES, IMAGE_SCALE_BYTES, MMA_ROWS, cdiv
from moe_gemm.formats.nvfp4 import BLOCK, NVFP4Tensor
from moe_gemm.formats.packings.nvfp4_images import NVFP4_IMAGES, STAGE_K, image_offsets
from moe_gemm.ops.moe import Problem


class HiddenImages(HiddenLayout):
    """FC1's output in NVFP4: an image for each stage of each CTA's rows of a tile."""

    @override
    def size(self, problem: Problem, tokens: int) -> int:
        token_tiles = (tiling.token_tile for tiling in TILINGS)
        parts = max(max_tiles(problem, tokens, tile) * cdiv(tile, MMA_ROWS) for tile in token_tiles)
        stage_bytes = parts * IMAGE_SCALE_BYTES + max_rows(problem, tokens) * CHUNK_ROW_BYTES
        return cdiv(problem.intermediate, STAGE_K) * stage_bytes

    @override
    def read(self, buffer: torch.Tensor, places: RowPlaces, width: int) -> torch.Tensor:
        stages, device = cdiv(width, STAGE_K), buffer.device
        before = places.part * IMAGE_SCALE_BYTES + places.first_row * CHUNK_ROW_BYTES
        size = IMAGE_SCALE_BYTES + places.padded_rows * CHUNK_ROW_BYTES
        images = before[:, None] * stages + size[:, None] * torch.arange(stages, device=device)
        codes, scale_bytes = (
            buffer[(images[..., None] + offsets[places.row, None]).flatten(1)]
            for offsets in image_offsets(device)
        )
        scales = scale_bytes[:, : width // BLOCK].view(torch.float8_e4m3fn)
        one = torch.ones((), dtype=torch.float32, device=device)
        return NVFP4Tensor(codes[:, : width // 2], scales, one).dequantize()


class Sm100Family(CuteFamily):
    """The tensor cores multiply NVFP4 by NVFP4, with both block scales."""

    name, title, archs = "sm100", "Blackwell", ("sm_100", "sm_103")
    build = "sm100-r3"
    packings = MappingProxyType({("nvfp4", "w4a4"): NVFP4_IMAGES})
    # Wide, because its cost model has not been compared with a GPU.
    search_within = 2.0

    @override
    def is_made_for(self, arch: str, precision: str) -> bool:
        return self.runs_on(arch) and precision == "w4a4"

    @override
    def dataflow(self, problem: Problem) -> Dataflow:
        return Dataflow(NVFP4Prologue(problem), HiddenImages(), partials_bytes(problem))

    @override
    def all_tilings(self, problem: Problem) -> Sequence[Tiling]:
        return TILINGS
