"""What a dense product computes, and what its runner needs of a backend's tactic."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from moe_gemm.ops.moe import BYTES_PER_WEIGHT


@dataclass(frozen=True)
class LinearProblem:
    """`[T, k]` in `dtype` times the transpose of `[n, k]`. `weights` is `nvfp4` or a dtype."""

    n: int
    k: int
    weights: str
    dtype: str
    out_dtype: str
    biased: bool = False

    @property
    def weight_bytes(self) -> float:
        """Of the whole matrix."""
        each = (
            BYTES_PER_WEIGHT if self.weights == "nvfp4" else getattr(torch, self.weights).itemsize
        )
        return self.n * self.k * each


class Operands(NamedTuple):
    """All are contiguous, and aligned to 16 bytes.

    Attributes:
        weight: `[n, k]`, or for NVFP4 the bytes of Hopper's packing.
        global_scale: For NVFP4, one float32.
        bias: `[n]`, in the weight's dtype; for NVFP4, in float32.
    """

    weight: torch.Tensor
    global_scale: torch.Tensor | None
    bias: torch.Tensor | None


Multiply = Callable[[torch.Tensor, Operands], torch.Tensor]
"""Returns a new `[T, n]`. x is not empty, is on the current device, and is contiguous or passes
`launch.has_aligned_rows`; the latter always holds if k is a multiple of 8."""
