"""vLLM's Triton kernel, with the tiles that vLLM would choose."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import triton.language as tl
from vllm.model_executor.layers.fused_moe.fused_moe import (
    _prepare_expert_assignment,
    invoke_fused_moe_triton_kernel,
    try_get_optimal_moe_config,
)

from bench_moe.peers import UnavailableError, Variants, local_map, stacked_parts
from bench_moe.peers.glue import gemm_input, sum_slots
from moe_gemm.formats.fp8 import BLOCK, FP8_BLOCK
from moe_gemm.formats.storage import Weights
from moe_gemm.ops.moe import Problem


class VllmTriton:
    """It takes one scale for gate and up together, so a tensor's scale is given as its rows'."""

    def __init__(self, problem: Problem, weights: Weights, _: Sequence[int]) -> None:
        self._problem, self._is_fp8 = problem, problem.inputs.is_quantized
        self._gemms, self._local_map = stacked_parts(weights), local_map(problem, weights.device)
        self._block = [BLOCK, BLOCK] if problem.format == FP8_BLOCK else None
        if len(self._gemms[0]) > 1 and not self._is_fp8:
            raise UnavailableError("it multiplies FP8 weights by FP8 activations only")
        if self._is_fp8 and not self._block:
            for gemm in self._gemms:
                codes, scales = gemm
                gemm[1] = scales.repeat_interleave(codes.shape[1] // scales.shape[1], 1)

    def _group(self, width: int) -> int | None:
        """The channels of an input that share a scale."""
        if not self._is_fp8:
            return None
        return BLOCK if self._block else width

    def _multiply(
        self, gemm: int, inputs: tuple[torch.Tensor, Any], ids: torch.Tensor, *arguments: Any
    ) -> torch.Tensor:
        codes, scales, *_ = *self._gemms[gemm], None
        assert codes is not None
        out = codes.new_empty((*ids.shape, codes.shape[1]), dtype=torch.bfloat16)
        *tables, tiles = arguments
        invoke_fused_moe_triton_kernel(
            *(inputs[0], codes, out, inputs[1], scales, None, *tables),
            mul_routed_weight=False,
            top_k=1 if gemm else ids.shape[1],
            config=tiles,
            compute_type=tl.bfloat16,
            use_fp8_w8a8=self._is_fp8,
            use_int8_w8a8=False,
            use_int8_w8a16=False,
            use_int4_w4a16=False,
            per_channel_quant=self._is_fp8 and not self._block,
            block_shape=self._block,
        )
        return out.flatten(0, 1)

    def _run(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, tiles: dict[str, int]
    ) -> torch.Tensor:
        problem, local = self._problem, self._problem.local_experts
        tables = _prepare_expert_assignment(
            ids,
            tiles,
            *ids.shape,
            problem.num_experts,
            self._local_map,
            ignore_invalid_experts=True,
        )
        rows = self._multiply(0, gemm_input(x, self._group(problem.hidden)), ids, *tables, tiles)
        hidden = gemm_input(rows, self._group(problem.intermediate), ids, local)
        return sum_slots(self._multiply(1, hidden, ids, *tables, tiles), ids, weights, local)

    def variants(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Variants:
        """The tiles for all the tokens, as vLLM asks, and those for this rank's share of them."""
        problem, shapes = self._problem, [gemm[0].shape for gemm in self._gemms]
        share = max(len(x) * problem.local_experts // problem.num_experts, 1)
        variants: dict[str, Callable[[], torch.Tensor]] = {}
        for tokens in (len(x), share):
            kind = "fp8_w8a8" if self._is_fp8 else None
            tiles = try_get_optimal_moe_config(*shapes, problem.top_k, kind, tokens, self._block)
            name = f"m{tiles['BLOCK_SIZE_M']}_n{tiles['BLOCK_SIZE_N']}"
            variants.setdefault(name, partial(self._run, x, ids, weights, tiles))
        return variants
