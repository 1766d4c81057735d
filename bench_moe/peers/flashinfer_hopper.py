"""FlashInfer's own layers for Hopper: SM90 CuTeDSL, Colonels and Frost."""

from functools import partial
from typing import Any

import torch
from flashinfer import fused_moe
from typing_extensions import override

from bench_moe.failures import UnavailableError
from bench_moe.peers import Variants, stacked_parts, typed_scales
from bench_moe.peers.flashinfer_base import FlashInferLayer, interleaved, into_output
from bench_moe.peers.glue import gemm_input
from moe_gemm.formats.base import parts_of
from moe_gemm.formats.fp8 import BLOCK
from moe_gemm.formats.storage import Weights

SM90_RUN = 32
FROST_MAX_TOKENS = 8
COLONELS_STAGES = {8: (3, 5), 16: (2, 5), 32: (4, 5), 48: (4, 5), 64: (4, 5), 80: (4,), 128: (3, 4)}
"""By a tile's rows. Its whole catalogue is hundreds of kernels, so it tunes over this spread."""
COLONELS_WARPS, COLONELS_COLUMNS = 8, 32


class Sm90CuTeDSL(FlashInferLayer):
    """A gathering FC1 and a finalising FC2, in bfloat16."""

    @override
    def prepare(self, weights: Weights) -> None:
        (fc1,), (fc2,) = stacked_parts(weights, "up")
        self._layer = partial(
            fused_moe.cute_dsl_fused_moe_bf16,
            w1_weight=interleaved(fc1, SM90_RUN),
            w2_weight=fc2,
            num_experts=self.problem.num_experts,
            top_k=self.problem.top_k,
            num_local_experts=self.problem.local_experts,
        )

    @override
    def calls(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Variants:
        def call(out: torch.Tensor, *, is_fused: bool) -> None:
            self._layer(x, ids, weights, use_fused_finalize=is_fused, moe_output=out)

        names = {"atomic": True, "summed": False}
        return {name: into_output(x, partial(call, is_fused=flag)) for name, flag in names.items()}


class _Backend(FlashInferLayer):
    """One backend of FlashInfer's `MoELayer`, which is the only way to reach it."""

    def build(self, key: str, backend: Any, view: dict[str, Any], **formats: str) -> None:
        problem = self.problem
        formats = {part: fused_moe.QuantFormat[name] for part, name in formats.items()}
        config = fused_moe.MoEConfig(
            routing=fused_moe.RoutingConfig(problem.num_experts, problem.top_k),
            quant=fused_moe.QuantConfig(**formats),
            experts=fused_moe.ExpertConfig(problem.intermediate, 0, problem.local_experts),
            backend=fused_moe.BackendOptions((backend,)),
            execution=fused_moe.ExecutionConfig(tune_max_num_tokens=self.max_tokens),
        )
        self._layer, self._weights = (
            fused_moe.MoELayer(config),
            fused_moe.MoEWeightPack({key: view}),
        )

    def run(self, *inputs: torch.Tensor | None) -> torch.Tensor:
        """Takes x, its scales, the ids and the weights."""
        mode = fused_moe.RoutingInputMode.UnpackedPrecomputed
        tokens = fused_moe.MoEActivationPack(*inputs, routing_input_mode=mode)
        out: torch.Tensor = self._layer(tokens, self._weights)
        return out


def _backend_config(name: str) -> Any:
    if not hasattr(fused_moe, name):
        raise UnavailableError("this FlashInfer is too old to have it")
    return getattr(fused_moe, name)


def _is_tried(tactic: Any) -> bool:
    if tactic.variant == "bf16_gemv":
        return bool(tactic.block_n == 16 * tactic.warp_n)
    is_usual = (tactic.block_n, tactic.warp_n) == (COLONELS_COLUMNS, COLONELS_WARPS)
    return is_usual and tactic.stages in COLONELS_STAGES.get(tactic.block_m, ())


class Colonels(_Backend):
    """FC1, SwiGLU and FC2 in one kernel."""

    @override
    def prepare(self, weights: Weights) -> None:
        problem, is_fp8 = self.problem, self.problem.inputs.is_quantized
        kind = _backend_config("ColonelsFp8BlockConfig" if is_fp8 else "ColonelsBf16Config")
        (fc1, *fc1_scales), (fc2, *fc2_scales) = stacked_parts(weights, "up")
        view = kind.prepare_weights(
            fc1,
            fc2,
            num_local_experts=problem.local_experts,
            hidden_size=problem.hidden,
            intermediate_size=problem.intermediate,
            **dict(zip(("w1_scale", "w2_scale"), fc1_scales + fc2_scales, strict=False)),
        )
        backend = kind(tuple(filter(_is_tried, fused_moe.get_colonels_tactics(90, fp8=is_fp8))))
        key, name = ("colonels_fp8_block", "DeepSeekFp8") if is_fp8 else ("colonels_bf16", "BF16")
        self.build(key, backend, view, weight=name, activation=name)

    @override
    def calls(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Variants:
        def run() -> torch.Tensor:
            values, scales = gemm_input(x, BLOCK if self.problem.inputs.is_quantized else None)
            return self.run(values, None if scales is None else scales.T, ids, weights)

        return {"colonels": run}


class Frost(_Backend):
    """Two kernels on the CUDA cores, for a few tokens."""

    @override
    def prepare(self, weights: Weights) -> None:
        kind, matrices = _backend_config("FrostLowLatencyConfig"), weights.row_major()
        fc1, fc2 = (
            [codes, typed_scales(scales), *parts_of(matrices[own])[2:]]
            for (codes, scales), own in zip(
                stacked_parts(weights, "up"), ("up", "down"), strict=True
            )
        )
        name = self.problem.weights
        if name == "int4":  # Its codes are in two's complement, and ours are the value plus 8.
            name, fc1[0], fc2[0] = "mxint4", fc1[0] ^ 0x88, fc2[0] ^ 0x88
        view = getattr(kind, f"prepare_{name}_weight_only_weights")(*fc1, *fc2)
        self.build("frost_low_latency", kind(FROST_MAX_TOKENS), view, weight=name.upper())

    @override
    def calls(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Variants:
        if len(x) > FROST_MAX_TOKENS:
            raise UnavailableError(f"it takes {FROST_MAX_TOKENS} tokens at most")
        return {"frost": partial(self.run, x, None, ids, weights)}
