"""What a layer computes, without its data."""

from dataclasses import dataclass
from functools import cached_property

import torch

from moe_gemm.ops.activations import Activation, ReLU2

MAX_RELATIVE_ERROR = 0.006
MAX_ROW_ERROR = 0.02
"""Relative L2 errors of the output, overall and in each row."""
BYTES_PER_WEIGHT = 0.5 + 1 / 16
"""In NVFP4."""
MAX_ATOMIC_TOP_K = 12
"""Each atomic add rounds the sum. Beyond this many, bfloat16 would miss the accuracy bound."""


def dtype_name(dtype: torch.dtype) -> str:
    """As problems and keys spell it."""
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Problem:
    """A layer's shape and options on one rank, with the routes per token and x's dtype."""

    hidden: int
    intermediate: int
    num_experts: int
    local_experts: int
    top_k: int
    dtype: str
    activation: Activation
    precision: str = "w4a16"
    deterministic: bool = False
    biased: bool = False

    @cached_property
    def w4a4(self) -> bool:
        """Whether both GEMMs' inputs are rounded to NVFP4."""
        return self.precision == "w4a4"

    @cached_property
    def bytes_per_weight(self) -> float:
        """With its share of a block scale."""
        return 2.0 if self.precision == "bf16" else BYTES_PER_WEIGHT

    @cached_property
    def fc1_dtype(self) -> str:
        """In which x reaches a 16-bit FC1."""
        return self.dtype if self.precision == "w4a16" else "bfloat16"

    @cached_property
    def fc1_rows(self) -> int:
        """Weight rows per expert, gate and up together."""
        return self.intermediate * (1 if isinstance(self.activation, ReLU2) else 2)

    @cached_property
    def ordered(self) -> bool:
        """Whether a token's rows are stored and then summed in order, not added atomically."""
        return self.deterministic or self.top_k > MAX_ATOMIC_TOP_K

    @cached_property
    def finalize(self) -> tuple[str, str]:
        """FC2's epilogue, and the dtype of the rows that it adds or stores."""
        return ("ordered", "bfloat16") if self.ordered else ("atomic", self.dtype)

    def matrix(self, op: str) -> tuple[int, int]:
        """N and K of `fc1` or `fc2`."""
        return (self.fc1_rows, self.hidden) if op == "fc1" else (self.hidden, self.intermediate)

    @property
    def weights_per_expert(self) -> int:
        """Of both GEMMs."""
        return self.hidden * (self.fc1_rows + self.intermediate)

    def work(self, rows: int, active_experts: int) -> tuple[float, float]:
        """The FLOPs, and the bytes of weights that must be read."""
        weights = self.weights_per_expert
        return 2.0 * rows * weights, active_experts * weights * self.bytes_per_weight


GEMMS = ("fc1", "fc2")
