"""A Triton tile's time. The constants come from data sheets and instruction counts, and rank."""

from functools import lru_cache
from typing import NamedTuple

from moe_gemm.backends.cost import soft_max, steady_us
from moe_gemm.backends.triton.kernels.specs import GemmSpec
from moe_gemm.backends.triton.kernels.toolchain import capability
from moe_gemm.formats.geometry import cdiv
from moe_gemm.formats.nvfp4 import NVFP4
from moe_gemm.ops.linear import LinearProblem
from moe_gemm.ops.moe import Problem

CYCLES_PER_US = 1550.0
L2_BYTES_PER_CYCLE = 36.0
"""Per SM."""
DECODED_PER_CYCLE = 30.0
STAGE_CYCLES = 60.0
TILE_CYCLES = 1500.0
STORED_PER_CYCLE = 8.0
LAUNCH_US = 3.0
SORT_US = 4.0
REDUCE_US = 2.0


class Rates(NamedTuple):
    """An SM's multiply-adds per cycle, and the bytes that a GPU reads in a microsecond."""

    products: float
    memory: float


_RATES = {80: Rates(1024, 1.6e6), 90: Rates(1700, 2.8e6)} | dict.fromkeys(
    (100, 103), Rates(2800, 6e6)
)
_GRAPHICS_CARD = Rates(384, 0.85e6)


def rates(arch: str) -> Rates:
    """Of a typical card."""
    return _RATES.get(capability(arch), _GRAPHICS_CARD)


def weight_bytes(spec: GemmSpec) -> float:
    """Of one weight."""
    return NVFP4.bytes_per_weight if spec.packed else 2.0


def tile_us(spec: GemmSpec, rows: int, k: int, arch: str) -> float:
    """With an SM to itself. Unlike Hopper's own kernels, a tile multiplies its padding too."""
    math = spec.n_tile * spec.token_tile / rates(arch).products
    if spec.packed:
        math += spec.n_tile / DECODED_PER_CYCLE
    loads = (spec.n_tile * weight_bytes(spec) + 2 * rows) / L2_BYTES_PER_CYCLE
    loop = k * (soft_max(math, loads) + STAGE_CYCLES / spec.tile.stage_k)
    return (loop + TILE_CYCLES + spec.n_tile * rows / STORED_PER_CYCLE) / CYCLES_PER_US


@lru_cache(maxsize=4096)
def gemm_us(
    problem: Problem, op: str, spec: GemmSpec, tokens: int, sm_count: int, arch: str
) -> float:
    """The expected time of `fc1`, with the sort, or of `fc2`."""

    def tile_time(spec: GemmSpec, rows: int, k: int) -> float:
        return tile_us(spec, rows, k, arch)

    steady = steady_us(problem, op, spec, tokens, max(sm_count, 1), tile_time, rates(arch).memory)
    return steady + LAUNCH_US + (SORT_US if op == "fc1" else 0.0)


def linear_us(
    problem: LinearProblem, spec: GemmSpec, splits: int, tokens: int, sm_count: int, arch: str
) -> float:
    """The expected time of a dense product, with the sum over its splits."""
    ctas = splits * cdiv(problem.n, spec.n_tile) * cdiv(tokens, spec.token_tile)
    each_us = tile_us(spec, min(tokens, spec.token_tile), cdiv(problem.k, splits), arch)
    memory = rates(arch).memory
    memory_us = (problem.weight_bytes + 2 * tokens * problem.k) / memory
    gemm = LAUNCH_US + soft_max(memory_us, cdiv(ctas, sm_count) * each_us)
    return gemm if splits == 1 else gemm + REDUCE_US + 8 * splits * tokens * problem.n / memory
