"""Chooses the K of a stage, for a persistent GEMM whose stages may hold several chunks."""

from collections.abc import Callable

from moe_gemm.backends.cutedsl.kernels.persistent.spec import PersistentSpec
from moe_gemm.formats.geometry import CHUNK_K, cdiv

MIN_STAGES = 4


def longest_stage(
    k: int, kernel: Callable[[int], PersistentSpec], least_stages: int = MIN_STAGES
) -> int:
    """The K per stage. It must divide K, and leave the pipeline deep enough."""
    chunks = cdiv(k, CHUNK_K)
    for stage_chunks in (4, 2):
        if chunks % stage_chunks == 0 and kernel(stage_chunks * CHUNK_K).stages >= least_stages:
            return stage_chunks * CHUNK_K
    return CHUNK_K
