"""FlashInfer's W4A4 layers: TensorRT-LLM's and CuTeDSL's for sm_100, and b12x for sm_120."""

from functools import partial

import flashinfer
import torch
from flashinfer import fused_moe
from typing_extensions import override

from bench_moe.peers import Variants
from bench_moe.peers.flashinfer_base import (
    FlashInferLayer,
    NVFP4Gemm,
    interleaved,
    into_output,
    nvfp4_gemms,
    swizzled,
)
from moe_gemm.formats import e4m3
from moe_gemm.formats.storage import Weights

RENORMALIZE = 1
"""The routing method that engines name when they bring the ids. It then routes nothing."""
CUTEDSL_RUN = 64


def _quantized(x: torch.Tensor, reciprocal: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns x's codes, and its scales as `[T, H/16]` bytes."""
    codes, scales = flashinfer.fp4_quantize(x, reciprocal, is_sf_swizzled_layout=False)
    return codes, scales.view(torch.uint8).reshape(len(x), -1)


def _shuffled(rows: torch.Tensor) -> torch.Tensor:
    """Transposes each 32 rows as 8 by 4, the order of TensorRT-LLM's epilogue."""
    return torch.unflatten(rows, 1, (-1, 8, 4)).transpose(2, 3).flatten(1, 3)


def _cutedsl_weights(fc1: NVFP4Gemm, fc2: NVFP4Gemm) -> dict[str, torch.Tensor]:
    """The CuTeDSL layers take the swizzled scales as a strided view, with the experts last."""
    arguments: dict[str, torch.Tensor] = {}
    for name, (codes, scales, *_) in {"w1": fc1, "w2": fc2}.items():
        tiles = swizzled(scales).view(len(scales), scales.shape[1] // 128, -1, 32, 4, 4)
        arguments |= {f"{name}_weight": codes, f"{name}_weight_sf": tiles.permute(3, 4, 1, 5, 2, 0)}
    return arguments


class TensorRTLLM(FlashInferLayer):
    """The generated kernels that vLLM prefers on a B200."""

    @override
    def prepare(self, weights: Weights) -> None:
        fc1, fc2 = nvfp4_gemms(self.problem, weights)
        fc1, fc2 = (
            fc1.with_rows(partial(interleaved, run=1)).with_rows(_shuffled),
            fc2.with_rows(_shuffled),
        )
        self._reciprocal = 1 / fc1.input_scale
        unused = "routing_bias", "n_group", "topk_group", "routed_scaling_factor", "gemm2_bias"
        self._layer = partial(
            fused_moe.trtllm_fp4_block_scale_routed_moe,
            **dict.fromkeys(unused),
            **dict.fromkeys(("gemm1_bias", "gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit")),
            gemm1_weights=fc1.codes,
            gemm1_weights_scale=swizzled(fc1.scales).view(e4m3.DTYPE),
            gemm2_weights=fc2.codes,
            gemm2_weights_scale=swizzled(fc2.scales).view(e4m3.DTYPE),
            output1_scale_scalar=fc1.alpha / fc2.input_scale,
            output1_scale_gate_scalar=fc1.alpha,
            output2_scale_scalar=fc2.alpha,
            num_experts=self.problem.num_experts,
            top_k=self.problem.top_k,
            intermediate_size=self.problem.intermediate,
            local_expert_offset=0,
            local_num_experts=self.problem.local_experts,
            routing_method_type=RENORMALIZE,
            tune_max_num_tokens=self.max_tokens,
        )

    @override
    def calls(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Variants:
        def call(out: torch.Tensor) -> None:
            codes, scales = _quantized(x, self._reciprocal)
            tokens = {"hidden_states": codes, "hidden_states_scale": scales.view(e4m3.DTYPE)}
            self._layer(topk_ids=(ids, weights), **tokens, output=out)

        return {"routed": into_output(x, call)}


class CuTeDSL(FlashInferLayer):
    """A gathering FC1 and a finalising FC2, as ours are."""

    @override
    def prepare(self, weights: Weights) -> None:
        fc1, fc2 = nvfp4_gemms(self.problem, weights)
        self._reciprocal = 1 / fc1.input_scale
        self._layer = partial(
            fused_moe.cute_dsl_fused_moe,
            **_cutedsl_weights(fc1.with_rows(partial(interleaved, run=CUTEDSL_RUN)), fc2),
            w1_alpha=fc1.alpha,
            fc2_input_scale=1 / fc2.input_scale,
            w2_alpha=fc2.alpha,
            num_experts=self.problem.num_experts,
            top_k=self.problem.top_k,
            num_local_experts=self.problem.local_experts,
            quant_mode="w4a4",
        )

    @override
    def calls(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Variants:
        def call(out: torch.Tensor) -> None:
            codes, scales = _quantized(x, self._reciprocal)
            routing = {"token_selected_experts": ids, "token_final_scales": weights}
            self._layer(x=codes, x_sf=scales[..., None], **routing, moe_output=out)

        return {"fused_finalize": into_output(x, call)}


class B12x(FlashInferLayer):
    """It has no expert parallelism in W4A4. In its favour, it is handed -1 for other ranks' ids."""

    @override
    def prepare(self, weights: Weights) -> None:
        problem, (fc1, fc2) = self.problem, nvfp4_gemms(self.problem, weights)
        # The function would prepare the weights again in each call that has an input scale.
        layer = fused_moe.B12xMoEWrapper(
            num_experts=problem.local_experts,
            top_k=problem.top_k,
            hidden_size=problem.hidden,
            intermediate_size=problem.intermediate,
            use_cuda_graph=True,
            max_num_tokens=self.max_tokens,
            quant_mode="nvfp4",
        )
        self._layer = partial(
            layer.run,
            **_cutedsl_weights(fc1, fc2),
            w1_alpha=fc1.weight_scale,
            input_global_scale=fc1.input_scale,
            fc2_input_scale=fc2.input_scale,
            w2_alpha=fc2.alpha,
        )

    @override
    def calls(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Variants:
        local = ids.where(ids < self.problem.local_experts, -1)
        routing = {"token_selected_experts": local, "token_final_scales": weights}
        return {"nvfp4": partial(self._layer, x=x, **routing)}
