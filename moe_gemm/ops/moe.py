"""What a layer computes, without its data."""

from dataclasses import dataclass
from functools import cached_property

import torch

from moe_gemm._checks import alternatives
from moe_gemm.formats.base import WeightFormat
from moe_gemm.formats.precisions import PRECISIONS, InputFormat
from moe_gemm.formats.registry import FORMATS
from moe_gemm.ops.activations import Activation

MAX_RELATIVE_ERROR = 0.006
MAX_ROW_ERROR = 0.02
"""Relative L2 errors of the output, overall and in each row."""
MAX_SIZE = (1 << 31) - 1
"""Kernels hold every size in an int32."""
MAX_ROUTES = 1 << 30
"""The most that a call's tokens times its top-k may be."""
MAX_ATOMIC_TOP_K = 12
"""Each atomic add rounds the sum. Beyond this many, bfloat16 would miss the accuracy bound."""
MAX_ATOMIC_TOP_K_IF_ROUNDED = 10
"""The same for weights that the kernels round as they decode them, which uses up some of it."""


def dtype_name(dtype: torch.dtype) -> str:
    """Spells a dtype as problems and keys do."""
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
    weights: str = "nvfp4"
    """The name of the weights' format."""
    batch_invariant: bool = False
    """Whether a token's bits must not depend on the batch or the tactic."""

    def __post_init__(self) -> None:
        if self.precision not in self.format.precisions:
            raise ValueError(
                f"precision must be {alternatives(self.format.precisions)} for "
                f"{self.format.title} weights, got {self.precision!r}"
            )
        if self.batch_invariant:
            object.__setattr__(self, "deterministic", True)

    @cached_property
    def format(self) -> WeightFormat:
        """The format of the weights."""
        return FORMATS[self.weights]

    @cached_property
    def inputs(self) -> InputFormat:
        """What both GEMMs' inputs are rounded to."""
        return PRECISIONS[self.precision].inputs

    @cached_property
    def w4a4(self) -> bool:
        """Whether both GEMMs' inputs are rounded to NVFP4."""
        return self.precision == "w4a4"

    @cached_property
    def x_dtype(self) -> str:
        """The dtype in which the first kernel reads x."""
        is_rounded = self.format.needs_bfloat16 and not self.inputs.is_quantized
        return "bfloat16" if is_rounded else self.dtype

    @cached_property
    def fc1_dtype(self) -> str:
        """The dtype in which x reaches a 16-bit FC1."""
        return "bfloat16" if self.inputs.is_quantized else self.x_dtype

    @cached_property
    def fc1_rows(self) -> int:
        """Weight rows per expert, gate and up together."""
        return self.intermediate * (2 if self.activation.gated else 1)

    @cached_property
    def ordered(self) -> bool:
        """Whether a token's rows are stored and then summed in order, not added atomically."""
        most = MAX_ATOMIC_TOP_K if self.format.decodes_exactly else MAX_ATOMIC_TOP_K_IF_ROUNDED
        return self.deterministic or self.top_k > most

    @cached_property
    def finalize(self) -> tuple[str, str]:
        """FC2's epilogue, and the dtype of the rows that it adds or stores."""
        return ("ordered", "bfloat16") if self.ordered else ("atomic", self.dtype)

    def matrix(self, op: str) -> tuple[int, int]:
        """N and K of `fc1` or `fc2`."""
        return (self.fc1_rows, self.hidden) if op == "fc1" else (self.hidden, self.intermediate)

    @property
    def weights_per_expert(self) -> int:
        """The weights of both GEMMs."""
        return self.hidden * (self.fc1_rows + self.intermediate)

    def expert_rows(self, tokens: int) -> float:
        """The rows that the average expert gets."""
        return tokens * self.top_k / self.num_experts

    def work(self, rows: int, active_experts: int) -> tuple[float, float]:
        """The FLOPs, and the bytes of weights that must be read."""
        weights = self.weights_per_expert
        return 2.0 * rows * weights, active_experts * weights * self.format.bytes_per_weight


GEMMS = ("fc1", "fc2")
