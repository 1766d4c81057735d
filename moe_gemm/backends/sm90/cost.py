"""A tile's time on Hopper. The constants are an H100's unless named, and only ratios matter."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

from autotune import Device
from moe_gemm.backends.cost import active_experts, soft_max, steady_us
from moe_gemm.backends.cutedsl.kernels.decoders.specs import HALF_K, STEP_K
from moe_gemm.backends.cutedsl.kernels.direct.spec import MIN_STAGES, DirectSpec
from moe_gemm.backends.cutedsl.kernels.persistent.spec import PersistentSpec
from moe_gemm.backends.cutedsl.split_k import most_splits
from moe_gemm.backends.sm90.kernels.a8_spec import Sm90A8Spec
from moe_gemm.backends.sm90.kernels.a16_spec import Sm90Spec
from moe_gemm.formats.geometry import CHUNK_K, CHUNK_ROW_BYTES, UNIT_ROWS, cdiv
from moe_gemm.ops.moe import Problem

S = TypeVar("S", bound=PersistentSpec)

CYCLES_PER_US = 1550.0
MEMORY_BYTES_PER_US = 3.05e6
H200_MEMORY_BYTES_PER_US = 4.4e6
L2_BYTES_PER_CYCLE = 40.0
"""Per SM."""
DECODE_CYCLES = 28.0
"""The least that a wgmma takes, however narrow."""
WGMMA_OVERHEAD_CYCLES = 10.0
STAGE_CYCLES = 100.0
TILE_CYCLES = 600.0
EPILOGUE_CYCLES_PER_SUM = 14.0
CLUSTER_BYTES_PER_CYCLE = 16.0
SPLIT_CYCLES = 30.0
CTA_START_US = 3.0
CLUSTERED_SHARE = 0.88
"""Of the SMs. A cluster cannot span two GPCs, so wide ones leave some SMs idle."""
PROMOTION_CYCLES = 20.0
"""The gap between the wgmmas of two promotion intervals, without the adding."""
FOLD_CYCLES = 120.0
"""Decoding half a chunk of one unit to e4m3."""
ADD_CYCLES = 4.9
"""One instruction of those that add an interval to the totals."""
CHUNK_CYCLES = 180.0
JOIN_US = 4.0
"""What a kernel that can split K spends on finding its splits and adding them up."""
SORT_US = {True: 1.7, False: 2.3}
"""By whether FC1 prefetches weights while the sort runs."""
REREAD_SHARE = 0.1
"""Of an expert's weights, what its further tiles no longer find in L2."""
START_US = {1: 3.5, 2: 2.3}
"""By CTAs per SM: a kernel that shares its SMs starts up while the one before still runs."""
SLOWDOWN = {1: 1.0, 2: 1.05}
"""By CTAs per SM: with half an SM, a kernel has fewer registers and fewer loads in flight."""
DIRECT_STEP_US = {1: 0.031, 2: 0.05}
"""By a warp's units: an SM's time for one warp's step, with its share of adding up and waiting."""
DIRECT_SLOWDOWN = {16: 1.0, 8: 1.15}
"""By a CTA's warps: with fewer, less of each step's latency is hidden."""
DIRECT_SHARES = {False: 0.92, True: 0.88}
"""The share of memory's rate that a direct kernel draws, by whether it has only two stages."""
DIRECT_START_US = 2.0
BULK_EPILOGUE_SHARE = 0.8
BULK_LEAST_K = 512
"""With a shorter K, L2 sets the pace, and bulk copies only take room from the loads."""
PAIR_SHARES = {True: 0.97, False: 1.01}
"""By whether most experts have tiles enough for a pair to share their weights."""
RESCALE_US = 10.0
"""The pass's launch, and the overlap of FC2 with FC1 that it prevents."""
RESCALE_TRAFFIC = 2.5
"""The pass reads and writes FC1's output, at a little less than memory's rate."""
SCALE_SET_ADDS = 0.2
"""What a chunk's own scales add to a promotion for each token, in units of `ADD_CYCLES`."""
LONG_SUM_SHARE = 0.9
"""Of a chunk's time, with sums of four chunks: the warpgroups then seldom wait for each other."""


def memory_rate(device: Device) -> float:
    """Bytes a microsecond. An H200 has an H100's SMs, so they set the pace sooner."""
    return H200_MEMORY_BYTES_PER_US if "H200" in device.name.split() else MEMORY_BYTES_PER_US


def _epilogue_cycles(spec: PersistentSpec, width: int, k: int) -> float:
    cycles = TILE_CYCLES + EPILOGUE_CYCLES_PER_SUM * spec.warp_units * width / 2
    if not spec.sends_rows:
        return cycles
    return cycles * (BULK_EPILOGUE_SHARE if k >= BULK_LEAST_K else 1 / BULK_EPILOGUE_SHARE)


def _tile_us(spec: Sm90Spec, rows: int, k: int) -> float:
    width = next(width for width in spec.widths if width >= rows)
    tensor = spec.n_tile / 64 * max(width / 2 + WGMMA_OVERHEAD_CYCLES, DECODE_CYCLES)
    loads = (
        STEP_K * (spec.panels * spec.panel_chunk_bytes / CHUNK_K + 2 * width) / L2_BYTES_PER_CYCLE
    )
    epilogue = _epilogue_cycles(spec, width, k)
    loop = k / STEP_K * soft_max(tensor, loads) + k / spec.stage_k * STAGE_CYCLES
    return (loop + epilogue) / CYCLES_PER_US


def _running_us(
    problem: Problem,
    op: str,
    spec: S,
    tokens: int,
    device: Device,
    tile_us: Callable[[S, int, int], float],
) -> float:
    splits = most_splits(problem, op) if spec.splits_k else 1
    sms, rate = device.sm_count, memory_rate(device)
    steady = steady_us(problem, op, spec, tokens, sms, tile_us, rate, splits, REREAD_SHARE)
    if spec.multicasts:
        steady *= PAIR_SHARES[problem.expert_rows(tokens) >= spec.token_tile]
    sort_us = SORT_US[spec.prefetches] * spec.is_fc1
    return steady * SLOWDOWN[spec.ctas_per_sm] + JOIN_US * spec.splits_k + sort_us


@lru_cache(maxsize=4096)
def gemm_us(problem: Problem, op: str, spec: Sm90Spec, tokens: int, device: Device) -> float:
    """The expected time of `fc1` or `fc2`."""
    return _running_us(problem, op, spec, tokens, device, _tile_us) + START_US[spec.ctas_per_sm]


def _a8_tile_us(spec: Sm90A8Spec, rows: int, k: int) -> float:
    """While one warpgroup decodes an interval and promotes it, the other multiplies."""
    width = next(width for width in spec.widths if width >= rows)
    halves = spec.sum_k // HALF_K
    multiplying = halves * width
    decoding = halves * FOLD_CYCLES if spec.decoder.folding else multiplying
    adds = width * (0.5 + SCALE_SET_ADDS * spec.has_scale_sets)
    run = soft_max(2 * multiplying, decoding + PROMOTION_CYCLES + adds * ADD_CYCLES)
    tensor = spec.warp_units * spec.chunk_k / spec.sum_k * run + CHUNK_CYCLES
    loads = (spec.stage_bytes + width * CHUNK_ROW_BYTES) / L2_BYTES_PER_CYCLE
    epilogue = _epilogue_cycles(spec, width, k)
    chunk = soft_max(tensor, loads) * (LONG_SUM_SHARE if spec.pass_chunks >= 4 else 1)
    return (cdiv(k, spec.chunk_k) * chunk + epilogue) / CYCLES_PER_US


@lru_cache(maxsize=4096)
def a8_gemm_us(problem: Problem, op: str, spec: Sm90A8Spec, tokens: int, device: Device) -> float:
    """The same with 8-bit activations, where sharing an SM makes no start faster."""
    running = _running_us(problem, op, spec, tokens, device, _a8_tile_us)
    if spec.is_fc1 and spec.is_rescaled:
        rows = problem.expert_rows(tokens) * problem.local_experts
        running += RESCALE_US + RESCALE_TRAFFIC * rows * problem.intermediate / memory_rate(device)
    return running + START_US[1]


def linear_us(n: int, k: int, spec: Sm90Spec, splits: int, tokens: int, sm_count: int) -> float:
    """The expected time of a dense product, whose CTAs each take one split of one tile."""
    blocks = cdiv(n, spec.n_tile)
    ctas = blocks * cdiv(tokens, spec.token_tile) * splits
    sms = sm_count * (CLUSTERED_SHARE if splits > 2 else 1)
    waves = math.ceil(ctas / (sms * spec.ctas_per_sm))
    exchanged = 4 * min(tokens, spec.token_tile) * spec.n_tile
    reduce_cycles = exchanged / CLUSTER_BYTES_PER_CYCLE + splits * SPLIT_CYCLES
    busy_us = _tile_us(spec, spec.token_tile, cdiv(k, splits)) + reduce_cycles / CYCLES_PER_US
    cta_us = busy_us * min(spec.ctas_per_sm, math.ceil(ctas / sms)) + CTA_START_US
    memory_us = blocks * spec.panels * spec.panel_chunk_bytes * k / CHUNK_K / MEMORY_BYTES_PER_US
    return START_US[1] + soft_max(memory_us + CTA_START_US, waves * cta_us)


def direct_us(problem: Problem, op: str, spec: DirectSpec, tokens: int, device: Device) -> float:
    """The expected time of a direct kernel. Its busiest SM may decode slower than memory reads."""
    n, k = problem.matrix(op)
    active = active_experts(problem, tokens)
    strips, steps = cdiv(n, spec.warp_units * UNIT_ROWS), cdiv(k, CHUNK_K)
    step_us = DIRECT_STEP_US[spec.warp_units] * DIRECT_SLOWDOWN[spec.warps]
    if spec.is_fc1:
        steps_us = (active * strips / device.sm_count + 0.5) * steps * step_us
    else:
        steps_us = cdiv(strips, device.sm_count) * active * steps * step_us
    memory_us = active * n * k * problem.format.bytes_per_weight / memory_rate(device)
    memory_us /= DIRECT_SHARES[spec.stages == MIN_STAGES]
    return soft_max(memory_us, steps_us) + DIRECT_START_US
