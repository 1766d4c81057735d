"""FlashInfer's CUTLASS layer, which vLLM prefers on Hopper under expert parallelism."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from flashinfer import fused_moe
from typing_extensions import override

from bench_moe.failures import UnavailableError
from bench_moe.peers import Variants, stacked_parts
from bench_moe.peers.flashinfer_base import FlashInferLayer, into_output, nvfp4_gemms, swizzled
from moe_gemm.formats.storage import Weights
from moe_gemm.ops.moe import Problem

W4A8_COMPENSATION = 64
"""Its W4A8 decode leaves this factor to the scale of each expert."""
_Arguments = tuple[list[torch.Tensor], list[torch.Tensor], dict[str, Any]]
"""FC1's and FC2's weights, its list of scales, and the flags that name the mode."""


def _bf16(problem: Problem, weights: Weights) -> _Arguments:
    return [codes for (codes,) in stacked_parts(weights, "up")], [], {}


def _fp8(problem: Problem, weights: Weights) -> _Arguments:
    codes, scales = map(list, zip(*stacked_parts(weights, "up"), strict=True))
    return codes, scales, {"use_deepseek_fp8_block_scale": True}


def _nvfp4(problem: Problem, weights: Weights) -> _Arguments:
    gemms, scales = nvfp4_gemms(problem, weights), []
    for gemm in gemms:
        scales += [1 / gemm.input_scale[0], swizzled(gemm.scales).view(torch.int32), gemm.alpha]
    return [gemm.codes.view(torch.int64) for gemm in gemms], scales, {}


def _mxfp4_a16(problem: Problem, weights: Weights) -> _Arguments:
    codes, scales = zip(*stacked_parts(weights, "up"), strict=True)
    return (
        [fused_moe.interleave_moe_weights_for_sm90_mixed_gemm(own, "fp4") for own in codes],
        [fused_moe.interleave_moe_scales_for_sm90_mixed_gemm(s).view(torch.int32) for s in scales],
        {"use_w4_group_scaling": True},
    )


def _mxfp4_a8(problem: Problem, weights: Weights) -> _Arguments:
    fold = fused_moe.preprocess_moe_weights_for_sm90_mixed_gemm_humming
    gemms = [fold(*gemm) for gemm in stacked_parts(weights, "up")]
    fc1, fc2 = ([s.view(torch.int32), W4A8_COMPENSATION * rest] for _, s, rest in gemms)
    flags = {"use_w4_group_scaling": True, "use_wfp4afp8_humming": True}
    return [gemm[0] for gemm in gemms], [*fc1, fc1[1].new_ones(()), *fc2], flags


_MODES: dict[tuple[str, str], Callable[[Problem, Weights], _Arguments]] = {
    ("bf16", "bf16"): _bf16,
    ("fp8", "w8a8"): _fp8,
    ("nvfp4", "w4a4"): _nvfp4,
    ("mxfp4", "w4a16"): _mxfp4_a16,
    ("mxfp4", "w4a8"): _mxfp4_a8,
}


class Cutlass(FlashInferLayer):
    """It sorts the routes, quantises x and sums the experts by itself."""

    @override
    def prepare(self, weights: Weights) -> None:
        problem = self.problem
        ranks, uneven = divmod(problem.num_experts, problem.local_experts)
        if uneven:
            raise UnavailableError("it needs the same number of experts on every rank")
        (fc1, fc2), scales, flags = _MODES[problem.weights, problem.precision](problem, weights)
        self._layer = partial(
            fused_moe.cutlass_fused_moe,
            fc1_expert_weights=fc1,
            fc2_expert_weights=fc2,
            output_dtype=torch.bfloat16,
            quant_scales=scales,
            ep_size=ranks,
            ep_rank=0,
            tune_max_num_tokens=self.max_tokens,
            **flags,
        )

    @override
    def calls(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Variants:
        return {"cutlass": into_output(x, lambda out: self._layer(x, ids, weights, output=out))}
