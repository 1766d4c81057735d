"""A tile's time on Blackwell. The constants come from a B200's data sheet; none was measured."""

from functools import lru_cache

from moe_gemm.backends.cost import soft_max, steady_us
from moe_gemm.backends.sm100.kernels.spec import Sm100Spec
from moe_gemm.formats.geometry import CHUNK_K, STAGE_STEPS, cdiv
from moe_gemm.formats.nvfp4 import NVFP4
from moe_gemm.ops.moe import Problem

CYCLES_PER_US = 1800.0
MEMORY_BYTES_PER_US = 7e6
L2_BYTES_PER_CYCLE = 50.0
"""Per SM."""
SHARED_BYTES_PER_CYCLE = 128.0
STEP_CYCLES_PER_COLUMN = 0.5
TILE_CYCLES = 300.0
EPILOGUE_CYCLES_PER_COLUMN = 10.0
CLUSTER_START_US = 0.5
"""For each CTA of a cluster but the first."""


def _tile_us(spec: Sm100Spec, rows: int, k: int) -> float:
    """Summed over the tile's CTAs."""
    weight_rows, step_bytes = spec.n_tile / spec.tile_ctas, CHUNK_K * NVFP4.bytes_per_weight
    tensor = spec.mma_shape[1] * STEP_CYCLES_PER_COLUMN
    reads = (weight_rows + spec.cta_rows) * step_bytes / SHARED_BYTES_PER_CYCLE
    loads = (weight_rows + rows / spec.cluster_ctas) * step_bytes / L2_BYTES_PER_CYCLE
    stages = cdiv(k, STAGE_STEPS * CHUNK_K)
    loop = stages * STAGE_STEPS * soft_max(max(tensor, reads), loads)
    epilogue = spec.sum_columns * EPILOGUE_CYCLES_PER_COLUMN
    return spec.tile_ctas * (max(loop, epilogue) + TILE_CYCLES) / CYCLES_PER_US


@lru_cache(maxsize=4096)
def gemm_us(problem: Problem, op: str, spec: Sm100Spec, tokens: int, sm_count: int) -> float:
    """The expected time of `fc1` or `fc2`."""
    steady = steady_us(problem, op, spec, tokens, sm_count, _tile_us, MEMORY_BYTES_PER_US)
    return steady + CLUSTER_START_US * (spec.cluster_ctas - 1)
