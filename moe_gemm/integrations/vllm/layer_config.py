"""Decides whether we can run one of vLLM's layers, from its configuration alone."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from moe_gemm import GELU, GeGLU, ReLU2, SiLU, SiTU, StepSwiGLU, SwiGLU
from moe_gemm.integrations.serving import schemes
from moe_gemm.integrations.serving.fine_blocks import FineBlocks
from moe_gemm.integrations.serving.layer_config import LayerConfig, rounding_for
from moe_gemm.integrations.serving.parameters import Rows
from moe_gemm.integrations.serving.schemes import Scheme
from moe_gemm.integrations.serving.startup_report import UnsupportedError
from moe_gemm.integrations.vllm import dispatch, internals
from moe_gemm.ops.activations import Activation

_ONLINE_FORMATS = {
    "Fp8PerTensorOnlineMoEMethod": "fp8_tensor",
    "Fp8PerBlockOnlineMoEMethod": "fp8",
    "Fp8PtpcOnlineMoEMethod": "fp8_channel",
}
"""The methods by which vLLM itself quantises a checkpoint as it loads, with our like format."""


def _online(method: Any) -> Scheme | None:
    return schemes.BF16 if method.requantization_source is None else None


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
    "MarlinMxfp4MoEMethod": lambda _: schemes.MXFP4,
    "PackedMxfp4MoEMethod": lambda _: schemes.MXFP4_COMPRESSED,
    "CompressedTensorsW4A4Mxfp4MoEMethod": lambda _: schemes.MXFP4_COMPRESSED,
    "CompressedTensorsW4A8Mxfp4MoEMethod": lambda _: schemes.MXFP4_COMPRESSED,
    "CompressedTensorsWNA16MoEMethod": lambda method: schemes.int4_compressed(
        method.weight_quant, method.moe.in_dtype
    ),
    "AutoGPTQMoEMethod": lambda method: schemes.int4_gptq(method.quant_config),
    "AutoAWQMoEMethod": lambda method: schemes.int4_awq(
        method.quant_config.group_size, method.quant_config.zero_point
    ),
    **dict.fromkeys(_ONLINE_FORMATS, _online),
}
_MODULES = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts", "DbrxExperts")
_MODELS_TIED_TO_KERNELS = ("Ergo", "Flint", "Inkling", "Zaya")
_LOADERS_OF_PACKED_WEIGHTS = ("ipc_cache", "model_share", "modelexpress")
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
    if _only_kernel_scales(module, method):
        raise UnsupportedError("vLLM applies its routed scaling factor only inside its own kernel")
    fine_blocks = _fine_blocks(moe, method)
    shard = moe.intermediate_size_per_partition
    layer_config = LayerConfig(
        name=module.layer_name,
        scheme=scheme,
        rows=_rows(moe.activation),
        activation=_activation(moe),
        hidden_size=moe.hidden_dim,
        intermediate_size=shard if fine_blocks else _intermediate_size(moe, method, scheme),
        local_experts=moe.num_local_experts,
        num_experts=max(moe.num_experts, moe.num_local_experts),
        dtype=moe.in_dtype,
        device=torch.empty(0, device=moe.device).device,
        is_calibrated=_is_calibrated(method, scheme),
        has_biases=moe.has_bias,
        rounded_to=rounding_for(scheme) or _ONLINE_FORMATS.get(name),
        fine_blocks=fine_blocks,
        batch_invariant=internals.is_batch_invariant(),
    )
    if unsupported := layer_config.unsupported():
        raise UnsupportedError(unsupported)
    return layer_config


def _obstacles(module: Any) -> Iterator[str]:
    moe, config = module.moe_config, internals.current_config()
    parallel, offload = moe.moe_parallel_config, config.offload_config
    if moe.is_lora_enabled:
        yield "LoRA is not supported"
    if config.model_config and config.model_config.enable_sleep_mode:
        yield "sleep mode is not supported"
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        yield "offloading weights is not supported"
    if internals.reloads_directly():
        yield "VLLM_RELOAD_MODE=direct is not supported"
    if (load_format := config.load_config.load_format) in _LOADERS_OF_PACKED_WEIGHTS:
        yield f"--load-format {load_format} brings weights in the layout of vLLM's kernel"
    if internals.decodes_with_own_kernels(config):
        yield "the model's specialised decode (--monokernel) reads the experts' weights itself"
    if config.parallel_config.enable_elastic_ep:
        yield "elastic expert parallelism is not supported"
    if type(module).__name__ not in _MODULES:
        yield f"the model brings its own experts, {type(module).__name__}"
    if config.model_config and config.model_config.architecture.startswith(_MODELS_TIED_TO_KERNELS):
        yield f"vLLM's code for {config.model_config.architecture} is tied to its own kernels"
    if parallel.use_passthrough_all2all or (
        parallel.use_all2all_kernels and parallel.all2all_backend not in dispatch.BACKENDS
    ):
        yield f"the all-to-all backend {parallel.all2all_backend} is not supported"
    if internals.dispatched_hidden_size(moe.hidden_dim, moe.in_dtype, parallel) != moe.hidden_dim:
        yield f"{parallel.all2all_backend} would pad the hidden size of {moe.hidden_dim}"
    if module.expert_map_manager.num_fused_shared_experts:
        if parallel.use_ep:
            yield "fused shared experts are not supported under expert parallelism"
        if getattr(module.quant_config, "online_quantization_config", None):
            yield "fused shared experts are not supported with online quantisation"


def _only_kernel_scales(module: Any, method: Any) -> bool:
    """Whether the routed scaling factor would be lost with the kernel that also routes.

    Otherwise vLLM applies the factor outside the experts: to their output, when the module's is 1,
    or in a router that has groups, a bias or a hash table.
    """
    if module.routed_scaling_factor in (None, 1) or module.use_grouped_topk:
        return False
    tables = module.e_score_correction_bias, getattr(module, "hash_indices_table", None)
    return all(table is None for table in tables) and method.is_monolithic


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


def _fine_blocks(moe: Any, method: Any) -> FineBlocks | None:
    """Set where vLLM would load FP8 shards in finer blocks, and we can join those again."""
    if not getattr(method, "weight_scale_refine", None) or moe.has_bias:
        return None
    if moe.intermediate_size % schemes.FP8_BLOCK_SIZE:
        return None
    size, channels = method.moe_block_shape[0], moe.intermediate_size_per_partition
    return FineBlocks.of_shard(size, channels, moe.tp_rank)


def _intermediate_size(moe: Any, method: Any, scheme: Scheme) -> int:
    """This rank's channels, padded where vLLM's loader can cut the shards at whole blocks."""
    size: int = moe.intermediate_size_per_partition
    if type(method).__name__ == "GptOssMxfp4MoEMethod":
        return size + -size % scheme.format.shard_multiple
    block = scheme.scale_rows
    is_ragged = moe.intermediate_size % block or moe.hidden_dim % block
    return size if is_ragged or moe.has_bias else size + -size % block


def _is_calibrated(method: Any, scheme: Scheme) -> bool:
    if not scheme.can_be_calibrated or method.use_a16:
        return False
    return not getattr(method, "per_token_activation", False)
