"""What the drivers of FlashInfer's layers share: its tuning, and its layouts of NVFP4 weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flashinfer
import torch

from bench_moe.peers import Variants, stacked_parts
from bench_moe.weights import calibrate
from moe_gemm.formats.base import parts_of
from moe_gemm.formats.storage import Weights
from moe_gemm.ops.moe import Problem


class FlashInferLayer(ABC):
    """A layer that FlashInfer's own tuner tunes before it is timed."""

    def __init__(self, problem: Problem, weights: Weights, token_counts: Sequence[int]) -> None:
        self.problem, self.max_tokens = problem, max(token_counts)
        self.prepare(weights)
        # One call compiles the layer now, beside the other peers, and times nothing.
        device, slots = weights.device, (1, problem.top_k)
        x = torch.ones(1, problem.hidden, dtype=torch.bfloat16, device=device)
        ids = torch.arange(problem.top_k, dtype=torch.int32, device=device).view(slots)
        for run in self.calls(x, ids, torch.ones(slots, device=device)).values():
            run()

    @abstractmethod
    def prepare(self, weights: Weights) -> None:
        """Lays our codes and scales out as the layer reads them, with no new rounding."""

    @abstractmethod
    def calls(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Variants:
        """Returns its ways to compute the layer, each with any quantising of x."""

    def variants(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Variants:
        """Returns the calls, tuned for this size."""
        calls = self.calls(x, ids, weights)
        with flashinfer.autotune(True):
            for run in calls.values():
                run()
        return calls


def into_output(x: torch.Tensor, call: Callable[[torch.Tensor], Any]) -> Callable[[], torch.Tensor]:
    """Gives a call a buffer to fill. A row that it leaves alone stays NaN, and fails the check."""
    out = torch.full_like(x, torch.nan)

    def run() -> torch.Tensor:
        call(out)
        return out

    return run


def interleaved(rows: torch.Tensor, run: int) -> torch.Tensor:
    """Alternates runs of rows from the two halves of each matrix in `[L, N, K]`."""
    return torch.unflatten(rows, 1, (2, -1, run)).transpose(1, 2).flatten(1, 3)


def swizzled(scales: torch.Tensor) -> torch.Tensor:
    """Stores `[L, N, K/16]` in tiles of 128 rows by 4, as Blackwell's tensor cores read scales."""
    experts, rows, columns = scales.shape
    tiles = scales.view(experts, rows // 128, 4, 32, columns // 4, 4)
    return tiles.transpose(2, 4).reshape(scales.shape)


class NVFP4Gemm(NamedTuple):
    """One GEMM's weights under W4A4.

    Attributes:
        codes: `[L, N, K/2]`.
        scales: `[L, N, K/16]`, row-major, as bytes.
        weight_scale: Each expert's global scale.
        input_scale: The input's global scale, as a multiplier of its codes.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    weight_scale: torch.Tensor
    input_scale: torch.Tensor

    @property
    def alpha(self) -> torch.Tensor:
        """What each expert's sums are multiplied by."""
        return self.weight_scale * self.input_scale

    def with_rows(self, reorder: Callable[[torch.Tensor], torch.Tensor]) -> "NVFP4Gemm":
        """Reorders the codes' and the scales' rows alike."""
        return self._replace(codes=reorder(self.codes), scales=reorder(self.scales))


def nvfp4_gemms(problem: Problem, weights: Weights) -> list[NVFP4Gemm]:
    """Returns FC1, with up's rows before gate's, and FC2."""
    matrices = weights.row_major()
    weight_scales = (parts_of(matrices[name])[2] for name in ("up", "down"))
    gemms = stacked_parts(weights, "up"), weight_scales, calibrate(problem, weights)
    return [
        NVFP4Gemm(codes, scales.view(torch.uint8), weight_scale, weight_scale.new_full((1,), scale))
        for (codes, scales), weight_scale, scale in zip(*gemms, strict=True)
    ]
