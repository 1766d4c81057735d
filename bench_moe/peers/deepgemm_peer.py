"""DeepGEMM's grouped GEMM, between vLLM's kernels as in vLLM."""

from collections.abc import Sequence
from functools import partial

import torch
from vllm.model_executor.layers.fused_moe.deep_gemm_utils import (
    deepgemm_moe_permute,
    deepgemm_unpermute_and_reduce,
)
from vllm.model_executor.layers.quantization.utils.fp8_utils import (
    silu_mul_per_token_group_quant_fp8_colmajor,
)
from vllm.utils import deep_gemm

from bench_moe.failures import UnavailableError
from bench_moe.peers import Variants, local_map, stacked_parts
from bench_moe.peers.glue import gemm_input
from moe_gemm.formats.fp8 import BLOCK
from moe_gemm.formats.storage import Weights
from moe_gemm.ops.moe import Problem


class DeepGemm:
    """Each expert's rows are copied together and padded to whole tiles."""

    def __init__(self, problem: Problem, weights: Weights, _: Sequence[int]) -> None:
        if not deep_gemm.is_deep_gemm_supported():
            raise UnavailableError("vLLM has no DeepGEMM for this GPU")
        self._experts, self._gemms = problem.local_experts, stacked_parts(weights)
        self._local_map = local_map(problem, weights.device)

    def _multiply(
        self, gemm: int, inputs: Sequence[torch.Tensor], ends: torch.Tensor
    ) -> torch.Tensor:
        codes, scales = self._gemms[gemm]
        out = codes.new_empty((len(inputs[0]), codes.shape[1]), dtype=torch.bfloat16)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
            tuple(inputs), (codes, scales), out, ends, use_psum_layout=True
        )
        return out

    def _run(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        *inputs, ends, places, tile = deepgemm_moe_permute(
            *gemm_input(x, BLOCK), ids, self._experts, self._local_map, None, use_psum_layout=True
        )
        with deep_gemm.mk_alignment_scope(tile):
            rows = self._multiply(0, inputs, ends)
            hidden = silu_mul_per_token_group_quant_fp8_colmajor(
                rows, use_ue8m0=False, expert_ends=ends, expert_alignment=tile
            )
            rows = self._multiply(1, hidden, ends)
        out = torch.empty_like(x)
        deepgemm_unpermute_and_reduce(rows, ids, weights, places, self._local_map, out)
        return out

    def variants(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Variants:
        """Returns its contiguous layout, which is the one for routed tokens."""
        return {"contiguous": partial(self._run, x, ids, weights)}
