"""A tile's time on Blackwell. The constants are estimates for a B200; none was measured."""

from functools import lru_cache

from moe_gemm.backends.cost import soft_max, steady_us
from moe_gemm.backends.cutedsl.split_k import most_splits
from moe_gemm.backends.sm100.kernels.spec import Sm100Spec
from moe_gemm.formats.geometry import CHUNK_K, cdiv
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
ROUND_TRIP_CYCLES = 500.0
"""To L2 and back under load, or to another CTA."""
TICKET_ARITHMETIC_CYCLES = 400.0
JOIN_US = 2.5
"""Finding a tile's parts and adding them up, as long as the same code takes on an H100."""
BUSY_SHARE = {1: 1.0, 2: 1.0, 4: 0.89}
"""Of the SMs, by CTAs per cluster. A cluster cannot span two GPCs, so wide ones leave some idle."""


def _ticket_cycles(spec: Sm100Spec, steps: int) -> float:
    """A tile's share of its ticket: the counter, the table of tiles, and the word to a cluster.

    FC2's row lookup runs beside the next ticket, and is shorter.
    """
    round_trips = 2 + (spec.cluster_ctas > 1)
    run = cdiv(spec.run_chunks, steps) if spec.has_runs else 1
    return (round_trips * ROUND_TRIP_CYCLES + TICKET_ARITHMETIC_CYCLES) / run


def _tile_us(spec: Sm100Spec, rows: int, k: int) -> float:
    """Summed over the tile's CTAs."""
    weight_rows, step_bytes = spec.n_tile / spec.tile_ctas, CHUNK_K * NVFP4.bytes_per_weight
    tensor = spec.mma_shape[1] * STEP_CYCLES_PER_COLUMN
    reads = (weight_rows + spec.cta_rows) * step_bytes / SHARED_BYTES_PER_CYCLE
    loads = (weight_rows + rows / spec.cluster_ctas) * step_bytes / L2_BYTES_PER_CYCLE
    steps = cdiv(k, CHUNK_K)
    loop = steps * soft_max(max(tensor, reads), loads)
    epilogue = spec.acc_columns * EPILOGUE_CYCLES_PER_COLUMN
    cycles = max(max(loop, epilogue) + TILE_CYCLES, _ticket_cycles(spec, steps))
    return spec.tile_ctas * cycles / CYCLES_PER_US


@lru_cache(maxsize=4096)
def gemm_us(problem: Problem, op: str, spec: Sm100Spec, tokens: int, sm_count: int) -> float:
    """The expected time of `fc1` or `fc2`."""
    sms = max(round(sm_count * BUSY_SHARE[spec.cluster_ctas]), 1)
    parts = most_splits(problem, op) if spec.splits_k else 1
    steady = steady_us(problem, op, spec, tokens, sms, _tile_us, MEMORY_BYTES_PER_US, parts)
    return steady + CLUSTER_START_US * (spec.cluster_ctas - 1) + JOIN_US * spec.splits_k
