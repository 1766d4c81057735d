"""Decides whether we can run one of vLLM's layers, from its configuration alone."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from moe_gemm import GELU, GeGLU, ReLU2, SiLU, SiTU, StepSwiGLU, SwiGLU
from moe_gemm.integrations.serving import schemes
from moe_gemm.integrations.serving.layer_config import LayerConfig, Rows
from moe_gemm.integrations.serving.schemes import Scheme
from moe_gemm.integrations.serving.startup_report import UnsupportedError
from moe_gemm.integrations.vllm import internals
from moe_gemm.ops.activations import Activation

# By exact class, since a model's own subclass may store or compute anything.
_SCHEMES: dict[str, Callable[[Any], Scheme | None]] = {
    "UnquantizedFusedMoEMethod": lambda _: schemes.BF16,
    "ModelOptNvFp4FusedMoE": lambda _: schemes.NVFP4_MODELOPT,
    "CompressedTensorsW4A4Nvfp4MoEMethod": lambda _: schemes.NVFP4_COMPRESSED,
    "Fp8MoEMethod": lambda method: schemes.fp8(method.weight_block_size),
    "ModelOptFp8MoEMethod": lambda _: schemes.FP8_TENSOR,
    "CompressedTensorsW8A8Fp8MoEMethod": lambda method: schemes.fp8_compressed(
        method.weight_quant, method.input_quant
    ),
    "GptOssMxfp4MoEMethod": lambda _: schemes.MXFP4,
    "Mxfp4MoEMethod": lambda _: schemes.MXFP4,
    "PackedMxfp4MoEMethod": lambda _: schemes.MXFP4_COMPRESSED,
    "CompressedTensorsW4A4Mxfp4MoEMethod": lambda _: schemes.MXFP4_COMPRESSED,
    "CompressedTensorsW4A8Mxfp4MoEMethod": lambda _: schemes.MXFP4_COMPRESSED,
}
_MODULES = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts", "DbrxExperts")
_MODELS_TIED_TO_KERNELS = ("Flint", "Inkling")
_DISPATCHERS = ("allgather_reducescatter", "deepep_high_throughput", "deepep_low_latency")
_ACTIVATIONS: dict[str, Callable[[Any], Activation]] = {
    "silu": lambda moe: SwiGLU(moe.swiglu_limit),
    "swigluoai": lambda _: SwiGLU(limit=7, alpha=1.702, beta=1),
    "swigluoai_uninterleave": lambda moe: SwiGLU(
        moe.swiglu_limit, moe.swiglu_alpha or 1, moe.swiglu_beta or 0
    ),
    "swiglustep": lambda _: StepSwiGLU(limit=7),
    "situ": lambda moe: SiTU(moe.activation_situ_beta, moe.activation_situ_linear_beta),
    "gelu": lambda _: GeGLU(approximate="none"),
    "gelu_tanh": lambda _: GeGLU(),
    "silu_no_mul": lambda _: SiLU(),
    "gelu_no_mul": lambda _: GELU(approximate="none"),
    "gelu_tanh_no_mul": lambda _: GELU(approximate="tanh"),
    "relu2_no_mul": lambda _: ReLU2(),
}


def admit(module: Any, method: Any) -> LayerConfig:
    """Raises `UnsupportedError` for a layer that must stay on vLLM's kernel. Changes nothing."""
    moe, name = module.moe_config, type(method).__name__
    for reason in _obstacles(module):
        raise UnsupportedError(reason)
    if name not in _SCHEMES or (scheme := _SCHEMES[name](method)) is None:
        raise UnsupportedError(f"the weight format that {name} loads here is not supported")
    layer_config = LayerConfig(
        name=module.layer_name,
        scheme=scheme,
        rows=_rows(moe.activation),
        activation=_activation(moe),
        hidden_size=moe.hidden_dim,
        intermediate_size=_intermediate_size(moe, method, scheme),
        local_experts=moe.num_local_experts,
        num_experts=max(moe.num_experts, moe.num_local_experts),
        dtype=moe.in_dtype,
        device=torch.empty(0, device=moe.device).device,
        is_calibrated=_is_calibrated(moe, method, scheme),
        has_biases=moe.has_bias,
    )
    if unsupported := layer_config.unsupported():
        raise UnsupportedError(unsupported)
    return layer_config


def _obstacles(module: Any) -> Iterator[str]:
    moe, config = module.moe_config, internals.current_config()
    parallel, offload = moe.moe_parallel_config, config.offload_config
    if moe.is_lora_enabled:
        yield "LoRA is not supported"
    if internals.is_batch_invariant():
        yield "batch invariance (VLLM_BATCH_INVARIANT) is not supported"
    if config.model_config and config.model_config.enable_sleep_mode:
        yield "sleep mode is not supported"
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        yield "offloading weights is not supported"
    if internals.reloads_directly():
        yield "VLLM_RELOAD_MODE=direct is not supported"
    if config.parallel_config.enable_elastic_ep:
        yield "elastic expert parallelism is not supported"
    if type(module).__name__ not in _MODULES:
        yield f"the model brings its own experts, {type(module).__name__}"
    if config.model_config and config.model_config.architecture.startswith(_MODELS_TIED_TO_KERNELS):
        yield f"vLLM's code for {config.model_config.architecture} is tied to its own kernels"
    if parallel.use_passthrough_all2all or (
        parallel.use_all2all_kernels and parallel.all2all_backend not in _DISPATCHERS
    ):
        yield f"the all-to-all backend {parallel.all2all_backend} is not supported"
    if internals.dispatched_hidden_size(moe.hidden_dim, moe.in_dtype, parallel) != moe.hidden_dim:
        yield f"{parallel.all2all_backend} would pad the hidden size of {moe.hidden_dim}"
    if parallel.use_ep and module.expert_map_manager.num_fused_shared_experts:
        yield "fused shared experts are not supported under expert parallelism"


def _rows(activation: Any) -> Rows:
    if not activation.is_gated:
        return Rows.UP_ONLY
    return Rows.ALTERNATING if activation.value == "swigluoai" else Rows.GATE_THEN_UP


def _activation(moe: Any) -> Activation:
    name = moe.activation.value
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {name} is not supported")
    activation = _ACTIVATIONS[name](moe)
    for field in ("limit", "alpha", "beta"):
        value = getattr(moe, f"swiglu_{field}")
        if value not in (None, getattr(activation, field, getattr(SwiGLU, field))):
            raise UnsupportedError(f"{name} with swiglu_{field}={value} is not supported")
    return activation


def _intermediate_size(moe: Any, method: Any, scheme: Scheme) -> int:
    """Of this rank's shard, padded where vLLM's loader can cut the shards at whole blocks."""
    size: int = moe.intermediate_size_per_partition
    if type(method).__name__ == "GptOssMxfp4MoEMethod":
        return size + -size % scheme.format.shard_multiple
    block = scheme.scale_rows
    is_ragged = moe.intermediate_size % block or moe.hidden_dim % block
    return size if is_ragged or moe.has_bias else size + -size % block


def _is_calibrated(moe: Any, method: Any, scheme: Scheme) -> bool:
    if not scheme.can_be_calibrated or method.use_a16:
        return False
    if getattr(method, "per_token_activation", False):
        return False
    # A rank loads only its own experts' compressed-tensors scales, which a moved one may exceed.
    return scheme is schemes.NVFP4_MODELOPT or not moe.moe_parallel_config.enable_eplb
