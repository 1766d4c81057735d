"""Reads the config of a layer of SGLang's, whose own method has made its parameters."""

import dataclasses
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from moe_gemm import GELU, GeGLU, ReLU2, SiLU, SiTU, StepSwiGLU, SwiGLU
from moe_gemm.integrations.serving import schemes
from moe_gemm.integrations.serving.fine_blocks import FineBlocks
from moe_gemm.integrations.serving.layer_config import LayerConfig, rounding_for
from moe_gemm.integrations.serving.parameters import Rows, expert_parameters
from moe_gemm.integrations.serving.schemes import Scheme
from moe_gemm.integrations.serving.startup_report import UnsupportedError
from moe_gemm.integrations.sglang import internals
from moe_gemm.ops.activations import Activation

_UNDERSTOOD_OPTIONS = {
    "activation",
    "apply_router_weight_on_input",
    "gate_up_interleaved",
    "gemm1_alpha",
    "gemm1_beta",
    "gemm1_clamp_limit",
    "hidden_size",
    "inplace",
    "intermediate_size_per_partition",
    "is_gated",
    "layer",
    "layer_id",
    "num_experts",
    "num_fused_shared_experts",
    "num_local_experts",
    "params_dtype",
    "routed_scaling_factor",
    "routing_method_type",
    "swiglu_limit",
    "top_k",
}
"""Any other field of a `MoeRunnerConfig` must be at its default, a later version's included."""
_UNREAD_PARTS = ("g_idx", "g_idx_sort_indices", "qzeros", "weight_g_idx", "weight_shape")
"""These hold nothing new in the INT4 checkpoints that we take: act-order is declined."""
_PLAIN_ACTIVATIONS: dict[tuple[str, bool], Activation] = {
    ("gelu", True): GeGLU(approximate="none"),
    ("gelu_tanh", True): GeGLU(),
    ("silu", False): SiLU(),
    ("gelu", False): GELU(),
    ("relu2", False): ReLU2(),
}
"""The activations with no parameters, by their name and whether they are gated."""


def _modelopt_nvfp4(method: Any) -> Scheme | None:
    config = method.quant_config
    is_stored = config.is_checkpoint_nvfp4_serialized and config.group_size == 16
    return schemes.NVFP4_MODELOPT if is_stored else None


def _fp8(method: Any) -> Scheme | None:
    if method.use_mxfp8:
        return None
    if method.is_fp4_expert:
        return schemes.MXFP4_UNDER_FP8_NAMES
    return (
        schemes.BF16
        if _is_online_fp8(method)
        else schemes.fp8(method.quant_config.weight_block_size)
    )


def _is_online_fp8(method: Any) -> bool:
    """Whether `--quantization fp8` asks for unquantised experts to get a scale for each matrix."""
    is_fp8 = type(method).__name__ == "Fp8MoEMethod"
    return is_fp8 and not method.quant_config.is_checkpoint_fp8_serialized


def _modelopt_fp8(method: Any) -> Scheme | None:
    return schemes.FP8_TENSOR if method.quant_config.is_checkpoint_fp8_serialized else None


def _int4_compressed(scheme: Any) -> Scheme | None:
    weights = SimpleNamespace(
        type="int", num_bits=scheme.num_bits, group_size=scheme.group_size, symmetric=scheme.sym
    )
    found = schemes.int4_compressed(weights, torch.get_default_dtype())
    if found is None or scheme.actorder not in (None, "static"):
        return None
    return dataclasses.replace(found, is_transposed=True)


_SCHEMES: dict[str, Callable[[Any], Scheme | None]] = {
    "UnquantizedFusedMoEMethod": lambda _: schemes.BF16,
    "ModelOptNvFp4FusedMoEMethod": _modelopt_nvfp4,
    "CompressedTensorsW4A4Nvfp4MoE": lambda _: schemes.NVFP4_COMPRESSED,
    "CompressedTensorsW4A16Nvfp4MoE": lambda _: schemes.NVFP4_COMPRESSED,
    "Fp8MoEMethod": _fp8,
    "ModelOptFp8MoEMethod": _modelopt_fp8,
    "CompressedTensorsW8A8Fp8MoE": lambda scheme: schemes.fp8_compressed(
        scheme.weight_quant, scheme.input_quant
    ),
    "Mxfp4MoEMethod": lambda _: schemes.MXFP4,
    "CompressedTensorsW4A16Mxfp4MoE": lambda _: schemes.MXFP4_COMPRESSED,
    "CompressedTensorsWNA16MoE": _int4_compressed,
    "CompressedTensorsWNA16TritonMoE": _int4_compressed,
    "GPTQMarlinMoEScheme": lambda scheme: schemes.int4_gptq(scheme.quant_config),
    "AWQMoEScheme": lambda scheme: schemes.int4_awq(
        scheme.quant_config.group_size, scheme.quant_config.zero_point
    ),
}
"""The key is the exact class that makes the parameters, since a subclass may lay out others."""


def name_of(layer: Any) -> str:
    """How messages name a layer. Some models give theirs no prefix."""
    return layer.layer_name or f"layer {layer.layer_id}"


def read_layer_config(layer: Any, method: Any) -> LayerConfig:
    """Raises `UnsupportedError` unless we can run the parameters that `method` has made."""
    config, scheme = layer.moe_runner_config, _scheme(method)
    if is_online := _is_online_fp8(method):
        del layer.w13_weight_scale, layer.w2_weight_scale
    _check_parameters(layer, scheme)
    intermediate_size = _intermediate_size(layer, scheme)
    layer_config = LayerConfig(
        name=name_of(layer),
        scheme=scheme,
        rows=_rows(config),
        activation=_activation(config),
        hidden_size=layer.hidden_size,
        intermediate_size=intermediate_size,
        local_experts=layer.num_local_experts,
        num_experts=layer.num_experts,
        dtype=layer.params_dtype,
        device=layer.get_parameter(f"w2_{scheme.parts[0]}").device,
        is_calibrated=_is_calibrated(layer, method, scheme),
        has_biases=layer.with_bias,
        rounded_to=rounding_for(scheme) or ("fp8_tensor" if is_online else None),
        fine_blocks=_fine_blocks(layer, method, intermediate_size),
        batch_invariant=internals.get_exec().deterministic.enable_deterministic_inference,
    )
    if reason := layer_config.unsupported():
        raise UnsupportedError(reason)
    return layer_config


def check_options(layer: Any, sglangs_backend: Any) -> None:
    """Raises `UnsupportedError` if the model asks something of a layer that we do not do."""
    if type(layer) not in (internals.FusedMoE, internals.DeepEPMoE):
        raise UnsupportedError(f"{type(layer).__name__} is a layer of the model's own")
    config = layer.moe_runner_config
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if field.name not in _UNDERSTOOD_OPTIONS and value != field.default:
            raise UnsupportedError(f"the model sets {field.name}={value}")
    if config.apply_router_weight_on_input and internals.get_moe_a2a_backend().is_deepep():
        raise UnsupportedError("the model weights the experts' inputs, and DeepEP their outputs")
    if config.activation == "situ" and sglangs_backend.is_flashinfer_mxfp4():
        raise UnsupportedError("on this GPU, Kimi-K3 reads the unsummed rows of SGLang's kernel")


def _scheme(maker: Any) -> Scheme:
    name = type(maker).__name__
    if name not in _SCHEMES or (scheme := _SCHEMES[name](maker)) is None:
        raise UnsupportedError(f"it does not read the format that {name} loads here")
    return scheme


def _check_parameters(layer: Any, scheme: Scheme) -> None:
    parts = (*scheme.parts, scheme.input_scale, "weight_bias", *_UNREAD_PARTS)
    known = {f"{matrix}_{part}" for matrix in ("w13", "w2") for part in parts}
    if unknown := sorted(dict(layer.named_parameters()).keys() - known):
        raise UnsupportedError(f"it would ignore the parameter {unknown[0]}")


def _intermediate_size(layer: Any, scheme: Scheme) -> int:
    """SGLang may have padded the channels, and it may make room for a gate that is missing."""
    inward, down = (getattr(layer, f"{w}_{scheme.parts[0]}").shape for w in ("w13", "w2"))
    if scheme.is_transposed:
        channels: int = layer.intermediate_size_per_partition
        rows = getattr(layer, f"w13_{scheme.parts[1]}").shape[2]
    else:
        channels, rows = down[2] * layer.hidden_size // inward[2], inward[1]
    if rows != channels * (2 if layer.moe_runner_config.is_gated else 1):
        raise UnsupportedError(f"its weights are {list(inward)} and {list(down)}")
    return channels


def _is_calibrated(layer: Any, method: Any, scheme: Scheme) -> bool:
    if scheme is schemes.NVFP4_MODELOPT:
        # Its input scales exist in any case, filled with ones.
        return not (method.quant_config.is_w4a16 or method.quant_config.use_per_token_activation)
    return scheme.can_be_calibrated and f"w2_{scheme.input_scale}" in expert_parameters(layer)


def _fine_blocks(layer: Any, method: Any, channels: int) -> FineBlocks | None:
    """SGLang refines its blocks of FP8 scales for a tensor-parallel shard that ends inside one."""
    if getattr(method, "w2_weight_block_size", None) is None:
        return None
    return FineBlocks.of_shard(method.w2_weight_block_size[1], channels, layer.moe_tp_rank)


def _rows(config: Any) -> Rows:
    if not config.is_gated:
        return Rows.UP_ONLY
    # The flag is on by default, and SGLang heeds it only for GPT-OSS's kind of SwiGLU.
    heeded = config.activation == "silu" and config.gemm1_alpha is not None
    return Rows.ALTERNATING if heeded and config.gate_up_interleaved else Rows.GATE_THEN_UP


def _activation(config: Any) -> Activation:
    """Reads these fields as SGLang's Triton kernels do."""
    alpha, beta, limit = config.gemm1_alpha, config.gemm1_beta, config.gemm1_clamp_limit
    match config.activation, config.is_gated, alpha, beta, limit, config.swiglu_limit:
        case "silu", True, None, None, None, swiglu_limit:
            return SwiGLU(swiglu_limit)
        case "silu", True, int() | float(), None | 1, _, None:
            return SwiGLU(limit, alpha, beta=1)
        case "silu", True, None, None, int() | float(), None if limit > 0:
            return StepSwiGLU(limit)
        case "situ", True, _, None, _, None:
            return SiTU(SiTU.beta if alpha is None else alpha, limit)
        case name, is_gated, None, None, None, None if (name, is_gated) in _PLAIN_ACTIVATIONS:
            return _PLAIN_ACTIVATIONS[name, is_gated]
    raise UnsupportedError(
        f"it lacks the {'gated' if config.is_gated else 'ungated'} activation {config.activation} "
        f"with alpha={alpha}, beta={beta} and limit={limit or config.swiglu_limit}"
    )
