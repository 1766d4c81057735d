"""vLLM's Triton kernel, with the tiles that vLLM would choose."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import triton.language as tl
from vllm.model_executor.layers.fused_moe.fused_moe import (
    _prepare_expert_assignment,
    invoke_fused_moe_triton_kernel,
    invoke_fused_moe_wna16_triton_kernel,
    try_get_optimal_moe_config,
)

from bench_moe.peers import Variants, local_map, stacked_parts
from bench_moe.peers.glue import gemm_input, sum_slots
from moe_gemm.formats.fp8 import BLOCK, FP8_BLOCK
from moe_gemm.formats.int4 import INT4Format
from moe_gemm.formats.storage import Weights
from moe_gemm.ops.moe import Problem

LEAST_TILE_ROWS = 16
"""For INT4 vLLM may name fewer, but only for a CUDA kernel. Triton multiplies no fewer."""


class VllmTriton:
    """It takes one scale for gate and up together, so a tensor's scale is given as its rows'."""

    def __init__(self, problem: Problem, weights: Weights, _: Sequence[int]) -> None:
        self._problem, self._is_fp8 = problem, problem.inputs.is_quantized
        self._gemms, self._local_map = stacked_parts(weights), local_map(problem, weights.device)
        self._block = [BLOCK, BLOCK] if problem.format == FP8_BLOCK else None
        self._is_int4 = isinstance(problem.format, INT4Format)
        if isinstance(problem.format, INT4Format):
            self._block = [0, problem.format.layout.group_size]
        if self._is_fp8 and not self._block:
            for gemm in self._gemms:
                codes, scales = gemm
                gemm[1] = scales.repeat_interleave(codes.shape[1] // scales.shape[1], 1)

    def _group(self, width: int) -> int | None:
        """Returns the channels of an input that share a scale."""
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
        if self._is_int4:
            invoke = partial(
                invoke_fused_moe_wna16_triton_kernel, inputs[0], codes, out, scales, None
            )
        else:
            invoke = partial(
                invoke_fused_moe_triton_kernel,
                *(inputs[0], codes, out, inputs[1], scales),
                use_fp8_w8a8=self._is_fp8,
                use_int8_w8a8=False,
                per_channel_quant=self._is_fp8 and not self._block,
            )
        invoke(
            *(None, *tables),
            mul_routed_weight=False,
            top_k=1 if gemm else ids.shape[1],
            config=tiles,
            compute_type=tl.bfloat16,
            use_int8_w8a16=False,
            use_int4_w4a16=self._is_int4,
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
            use_int4_w4a16=self._is_int4,
            block_shape=self._block,
            ignore_invalid_experts=True,
        )
        rows = self._multiply(0, gemm_input(x, self._group(problem.hidden)), ids, *tables, tiles)
        hidden = gemm_input(rows, self._group(problem.intermediate), ids, local)
        return sum_slots(self._multiply(1, hidden, ids, *tables, tiles), ids, weights, local)

    def variants(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Variants:
        """Tries the tiles for all the tokens, as vLLM asks, and those for this rank's share."""
        problem, shapes = self._problem, [gemm[0].shape for gemm in self._gemms]
        share = max(len(x) * problem.local_experts // problem.num_experts, 1)
        variants: dict[str, Callable[[], torch.Tensor]] = {}
        for tokens in (len(x), share):
            kind = "fp8_w8a8" if self._is_fp8 else "int4_w4a16" if self._is_int4 else None
            tiles = try_get_optimal_moe_config(*shapes, problem.top_k, kind, tokens, self._block)
            tiles = tiles | {"BLOCK_SIZE_M": max(tiles["BLOCK_SIZE_M"], LEAST_TILE_ROWS)}
            name = f"m{tiles['BLOCK_SIZE_M']}_n{tiles.get('BLOCK_SIZE_N', 'auto')}"
            variants.setdefault(name, partial(self._run, x, ids, weights, tiles))
        return variants
