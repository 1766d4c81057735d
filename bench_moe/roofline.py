"""The card's limits, measured with the same timer as the layer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch

from autotune.timing import time_on_gpu
from moe_gemm.formats import e4m3, nvfp4
from moe_gemm.formats.precisions import FP8Inputs, InputFormat, NVFP4Inputs

READ_BYTES = 2 << 30
MATMUL_SIZE = 8192
ROUNDS = 15
FP8_SPREAD = 100
"""The deviation of quantised values, whose largest are near 448."""
FIRST_WITH_FP8, FIRST_WITH_FP4 = (8, 9), (10, 0)
Product = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Roofline:
    """What no kernel beats by much.

    The rate in FP8 or FP4 is measured only if the workload's activations are in that format and
    the card can multiply it. That rate is then the limit.
    """

    launch_us: float
    read_tbps: float
    bf16_tflops: float
    fp8_tflops: float | None = None
    fp4_tflops: float | None = None

    @property
    def _tflops(self) -> float:
        return self.fp4_tflops or self.fp8_tflops or self.bf16_tflops

    def us(self, flops: float, weight_bytes: float) -> float:
        """Returns the larger of the time to read the weights and the time to multiply."""
        reading = self.launch_us + weight_bytes / self.read_tbps / 1e6
        return max(reading, flops / self._tflops / 1e6)

    def __str__(self) -> str:
        unit = " in FP4" if self.fp4_tflops else " in FP8" * bool(self.fp8_tflops)
        return (
            f"{self.launch_us:.1f} us + bytes at {self.read_tbps:.2f} TB/s, "
            f"or {self._tflops:.0f} TFLOP/s{unit}"
        )


def _time(run: Callable[[], object]) -> float:
    return median(time_on_gpu([run], ROUNDS)[0])


def fp8_product(a: torch.Tensor, b: torch.Tensor) -> Product:
    """One scale for each matrix and unpromoted sums are cuBLAS's fastest mode."""
    a, b = (e4m3.encode(FP8_SPREAD * matrix) for matrix in (a, b))
    one = torch.ones((), device=a.device)
    return partial(
        torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True
    )


def fp4_product(a: torch.Tensor, b: torch.Tensor) -> Product:
    """Multiplies in NVFP4. The scales are random, so cuBLAS's order of them makes no difference."""
    left, right = (
        nvfp4.quantize_with_scale(m, m.new_ones((), dtype=torch.float32)) for m in (a, b)
    )
    a, b = (matrix.codes.view(torch.float4_e2m1fn_x2) for matrix in (left, right))
    scales = left.block_scales.flatten(), right.block_scales.flatten()
    return partial(torch._scaled_mm, a, b.T, *scales, out_dtype=torch.bfloat16)


def measure_roofline(inputs: InputFormat) -> Roofline:
    """Times a one-element kernel, a plain read, and cuBLAS on random data (zeros run faster)."""
    data = torch.randn(READ_BYTES // 4, device="cuda")
    launch_us = _time(data[:1].neg_)
    # The difference of two sizes leaves the reduction's fixed cost out.
    read_us = _time(data.sum) - _time(data[: data.numel() // 4].sum)
    a, b, c = torch.randn(3, MATMUL_SIZE, MATMUL_SIZE, dtype=torch.bfloat16, device="cuda")
    products: dict[str, Product] = {"bf16_tflops": partial(torch.matmul, a, b.T, out=c)}
    capability = torch.cuda.get_device_capability()
    if isinstance(inputs, FP8Inputs) and capability >= FIRST_WITH_FP8:
        products["fp8_tflops"] = fp8_product(a, b)
    if isinstance(inputs, NVFP4Inputs) and capability >= FIRST_WITH_FP4:
        products["fp4_tflops"] = fp4_product(a, b)
    rates = {name: 2 * MATMUL_SIZE**3 / 1e6 / _time(run) for name, run in products.items()}
    return Roofline(launch_us, 0.75 * READ_BYTES / read_us / 1e6, **rates)
