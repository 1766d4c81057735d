"""The card's limits, measured with the same timer as the layer."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

import torch

from autotune import Trial
from autotune.timing import time_on_gpu

READ_BYTES = 2 << 30
MATMUL_SIZE = 8192
ROUNDS = 15


@dataclass(frozen=True)
class Roofline:
    """What no kernel beats by much."""

    launch_us: float
    read_tbps: float
    bf16_tflops: float

    def us(self, flops: float, weight_bytes: float) -> float:
        """The larger of the time to read the weights and the time to multiply."""
        reading = self.launch_us + weight_bytes / self.read_tbps / 1e6
        return max(reading, flops / self.bf16_tflops / 1e6)


def _time(run: Callable[[], object]) -> float:
    return median(time_on_gpu([Trial(run=run, check=float)], ROUNDS)[0])


def measure_roofline() -> Roofline:
    """A one-element kernel, a plain read, and cuBLAS on random data (zeros would run faster)."""
    data = torch.randn(READ_BYTES // 4, device="cuda")
    launch_us = _time(data[:1].neg_)
    # The difference of two sizes leaves the reduction's fixed cost out.
    read_us = _time(data.sum) - _time(data[: data.numel() // 4].sum)
    a, b, c = torch.randn(3, MATMUL_SIZE, MATMUL_SIZE, dtype=torch.bfloat16, device="cuda")
    matmul_us = _time(lambda: torch.matmul(a, b.T, out=c))
    return Roofline(
        launch_us, 0.75 * READ_BYTES / read_us / 1e6, 2 * MATMUL_SIZE**3 / matmul_us / 1e6
    )
