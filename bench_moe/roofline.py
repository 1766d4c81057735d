"""The card's limits, measured with the same timer as the layer."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch

from autotune.runner import Timed
from autotune.timing import time_on_gpu
from moe_gemm.formats import e4m3

READ_BYTES = 2 << 30
MATMUL_SIZE = 8192
ROUNDS = 15
FP8_SPREAD = 100
"""The deviation of quantised values, whose largest are near 448."""


@dataclass(frozen=True)
class Roofline:
    """What no kernel beats by much."""

    launch_us: float
    read_tbps: float
    bf16_tflops: float
    fp8_tflops: float | None = None
    """Measured only for a workload whose activations are FP8, and then it is the limit."""

    def us(self, flops: float, weight_bytes: float) -> float:
        """The larger of the time to read the weights and the time to multiply."""
        reading = self.launch_us + weight_bytes / self.read_tbps / 1e6
        return max(reading, flops / (self.fp8_tflops or self.bf16_tflops) / 1e6)


def _time(run: Callable[[], object]) -> float:
    return median(time_on_gpu([Timed(run=run)], ROUNDS)[0])


def _fp8_us(a: torch.Tensor, b: torch.Tensor) -> float:
    """With one scale a matrix and unpromoted sums, which is cuBLAS's fastest mode."""
    a, b = (e4m3.encode(FP8_SPREAD * matrix) for matrix in (a, b))
    one = torch.ones((), device=a.device)
    options: dict[str, Any] = {"out_dtype": torch.bfloat16, "use_fast_accum": True}
    return _time(lambda: torch._scaled_mm(a, b.T, one, one, **options))


def measure_roofline(*, fp8: bool = False) -> Roofline:
    """A one-element kernel, a plain read, and cuBLAS on random data (zeros would run faster)."""
    data = torch.randn(READ_BYTES // 4, device="cuda")
    launch_us = _time(data[:1].neg_)
    # The difference of two sizes leaves the reduction's fixed cost out.
    read_us = _time(data.sum) - _time(data[: data.numel() // 4].sum)
    a, b, c = torch.randn(3, MATMUL_SIZE, MATMUL_SIZE, dtype=torch.bfloat16, device="cuda")
    work = 2 * MATMUL_SIZE**3 / 1e6
    bf16_tflops = work / _time(lambda: torch.matmul(a, b.T, out=c))
    fp8_tflops = work / _fp8_us(a, b) if fp8 else None
    return Roofline(launch_us, 0.75 * READ_BYTES / read_us / 1e6, bf16_tflops, fp8_tflops)
