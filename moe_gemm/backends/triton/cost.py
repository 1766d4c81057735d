"""A Triton tile's time. The constants come from data sheets and instruction counts, and rank."""

from functools import lru_cache
from typing import NamedTuple

from moe_gemm.backends.cost import soft_max, steady_us
from moe_gemm.backends.triton.kernels.specs import TritonLoop
from moe_gemm.backends.triton.kernels.toolchain import capability
from moe_gemm.formats.geometry import cdiv
from moe_gemm.ops.linear import LinearProblem
from moe_gemm.ops.moe import Problem

CYCLES_PER_US = 1550.0
L2_BYTES_PER_CYCLE = 36.0
"""The rate at which one SM reads from L2."""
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
    """The rates of a typical card of an architecture."""
    return _RATES.get(capability(arch), _GRAPHICS_CARD)


def tile_us(loop: TritonLoop, rows: int, k: int, arch: str) -> float:
    """The time of a tile that has an SM to itself. It multiplies its padding too."""
    math = loop.n_tile * loop.token_tile / rates(arch).products * loop.x_bytes / 2
    if not loop.decoder.is_plain:
        math += loop.n_tile / DECODED_PER_CYCLE
    loads = (loop.n_tile * loop.decoder.bits / 8 + loop.x_bytes * rows) / L2_BYTES_PER_CYCLE
    cycles = k * (soft_max(math, loads) + STAGE_CYCLES / loop.stage_k)
    return (cycles + TILE_CYCLES + loop.n_tile * rows / STORED_PER_CYCLE) / CYCLES_PER_US


@lru_cache(maxsize=4096)
def gemm_us(
    problem: Problem, op: str, loop: TritonLoop, tokens: int, sm_count: int, arch: str
) -> float:
    """The expected time of `fc1`, with the sort, or of `fc2`."""

    def tile_time(loop: TritonLoop, rows: int, k: int) -> float:
        return tile_us(loop, rows, k, arch)

    steady = steady_us(problem, op, loop, tokens, max(sm_count, 1), tile_time, rates(arch).memory)
    return steady + LAUNCH_US + (SORT_US if op == "fc1" else 0.0)


def linear_us(
    problem: LinearProblem, loop: TritonLoop, splits: int, tokens: int, sm_count: int, arch: str
) -> float:
    """The expected time of a dense product, with the sum over its splits."""
    ctas = splits * cdiv(problem.n, loop.n_tile) * cdiv(tokens, loop.token_tile)
    each_us = tile_us(loop, min(tokens, loop.token_tile), cdiv(problem.k, splits), arch)
    memory = rates(arch).memory
    memory_us = (problem.weight_bytes + 2 * tokens * problem.k) / memory
    gemm = LAUNCH_US + soft_max(memory_us, cdiv(ctas, sm_count) * each_us)
    return gemm if splits == 1 else gemm + REDUCE_US + 8 * splits * tokens * problem.n / memory
