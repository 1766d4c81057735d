"""Every import from vLLM, and every use of its private names.

A name that has moved raises `ImportError` or `AttributeError`.
"""

import inspect
import os
from collections.abc import Callable
from functools import cache, partial, wraps
from importlib.util import find_spec
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import all2all_utils, modular_kernel
from vllm.model_executor.layers.fused_moe import topk_weight_and_reduce as reductions
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.fp8 import pad_tp_shard_to_weight_blocks
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader.reload import layerwise
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker import ubatch_utils, ubatching

from moe_gemm.integrations.serving.schemes import FP8_BLOCK_SIZE

MethodBase: Any = FusedMoEMethodBase
ModularExperts: Any = modular_kernel.FusedMoEExpertsModular
Kernel = modular_kernel.FusedMoEKernel
STANDARD = modular_kernel.FusedMoEActivationFormat.Standard
BATCHED = modular_kernel.FusedMoEActivationFormat.BatchedExperts
AlreadyReduced = reductions.TopKWeightAndReduceNoOP
ReducedByDispatcher = reductions.TopKWeightAndReduceDelegate
quant_config = FusedMoEQuantConfig.make
dispatched_hidden_size = all2all_utils.maybe_roundup_layer_hidden_size
current_config = get_current_vllm_config
default_dtype = set_default_torch_dtype
is_overlapping_batches = ubatching.dbo_enabled
load_when_complete = layerwise.initialize_online_processing
_make_dispatcher = all2all_utils.maybe_make_prepare_finalize
REPEAT_TOKEN_SCALE = torch.empty(0, device="cpu")
"""In place of an input scale, it asks for groups of FP8 that all have their token's scale."""
_COMPRESSED_FP8 = (
    "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe."
    "compressed_tensors_moe_w8a8_fp8:CompressedTensorsW8A8Fp8MoEMethod"
)


def is_batch_invariant() -> bool:
    """Whether a token's result must not depend on the rest of its batch."""
    return bool(envs.VLLM_BATCH_INVARIANT)


def reloads_directly() -> bool:
    """Whether new weights overwrite the loaded ones, which we free. vLLM 0.35 added this mode."""
    return getattr(envs, "VLLM_RELOAD_MODE", None) == "direct"


def decodes_with_own_kernels(config: Any) -> bool:
    """Whether the model runs its small batches in kernels that read the experts' parameters."""
    extra = config.additional_config
    backend = extra.get("decode_backend", "auto") if isinstance(extra, dict) else "auto"
    if config.kernel_config.monokernel or backend == "latency_specialized":
        return True
    # This one model does so unless it is told not to.
    is_glm = config.model_config and config.model_config.architecture.startswith("Glm5Next")
    is_default = is_glm and find_spec("vllm.models.glm5next.nvidia.specialized_decode")
    return bool(is_default) and backend == "auto"


def sms_beside_communication() -> int | None:
    """The SMs that vLLM leaves to computation while two batches overlap, if they ever do."""
    parallel = current_config().parallel_config
    if not parallel.use_ubatching:
        return None
    return int(ubatch_utils.create_sm_control_context(parallel).compute_sms)


def elements_loaded(module: Any) -> int:
    """How much of a module that `load_when_complete` is watching has reached its loaders."""
    return int(layerwise.get_layerwise_info(module).load_numel)


def dispatcher(module: Any, payload: Any) -> Any:
    """What moves a layer's tokens between ranks, and back, quantised as `payload` says."""
    return _make_dispatcher(
        module.moe_config,
        payload,
        routing_tables=module._expert_routing_tables(),
        allow_new_interface=True,
    )


@cache
def heed_repeat_token_scale(home: Any) -> None:
    """Wraps the quantiser that a dispatcher's module calls. Other layers' calls pass through."""
    quantize = home.moe_kernel_quantize_input

    @wraps(quantize)
    def quantize_or_repeat(x: torch.Tensor, scale: Any, *args: Any, **kwargs: Any) -> Any:
        if scale is not REPEAT_TOKEN_SCALE:
            return quantize(x, scale, *args, **kwargs)
        if not len(x):
            return quantize(x, None, *args, **kwargs)
        codes, scales = quantize(x, None, torch.float8_e4m3fn, per_act_token_quant=True)
        return codes, scales.repeat(1, x.shape[1] // FP8_BLOCK_SIZE)

    home.moe_kernel_quantize_input = quantize_or_repeat


def load_whole_blocks(method: Any) -> None:
    """Has FP8 shards padded to whole blocks of scales, where vLLM would cut the blocks finer."""
    pad_tp_shard_to_weight_blocks(method.moe, method.weight_block_size)
    method.weight_scale_refine, method.moe_block_shape = None, method.weight_block_size


def weight_only_fp8_method(module: Any) -> Any:
    """A method that can load FP8 experts with 16-bit activations, which vLLM refuses, or None."""
    config = module.quant_config
    if config is None or config.get_name() != "compressed-tensors":
        return None
    name = f"{module.layer_name}.0.{module.ckpt_down_proj_name}"
    scheme = config.get_scheme_dict(module, name) or {}
    weights: Any = scheme.get("weights")
    is_fp8 = config._is_fp8_w8a16(weights, None) and weights.num_bits == 8
    if scheme.get("input_activations") or not is_fp8:
        return None
    # Its constructor needs some activations that go with these weights.
    strategy = "token" if weights.strategy == "channel" else "tensor"
    inputs = SimpleNamespace(strategy=strategy, dynamic=weights.strategy != "tensor")
    method = resolve_name(_COMPRESSED_FP8)(weights, inputs, module.moe_config)
    method.input_quant, method.static_input_scales = None, False
    return method


def check_overrides(ours: type, base: type) -> None:
    """Raises `AttributeError` unless our methods take just what vLLM's of the same name take."""
    if inspect.isabstract(ours):
        raise AttributeError(f"{base.__name__} has new abstract methods")
    for name, function in inspect.getmembers(ours, inspect.isfunction):
        if function.__module__.startswith("moe_gemm") and not name.startswith("_"):
            theirs = list(inspect.signature(getattr(base, name)).parameters)
            if theirs != list(inspect.signature(function).parameters):
                raise AttributeError(f"{base.__name__}.{name} now takes {', '.join(theirs)}")


def intercept_methods(offer: Callable[[Any, Any], Any]) -> None:
    """Has `offer` see each module of experts with vLLM's method, and give the one to use."""
    # `register_oot` would miss the subclasses that some models, such as GPT-OSS, bring.
    choose = RoutedExperts._get_quant_method

    @wraps(choose)
    def choose_and_offer(module: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            stock = choose(module, *args, **kwargs)
        except (AttributeError, RuntimeError, ValueError) as refusal:
            if (loader := weight_only_fp8_method(module)) is None:
                raise
            if (ours := offer(module, loader)) is loader:
                raise RuntimeError(
                    f"vLLM has no kernel for the weight-only FP8 experts of {module.layer_name}, "
                    "and moe-gemm has declined them for the reason that it has just logged"
                ) from refusal
            return ours
        return offer(module, stock)

    variables = envs.environment_variables
    # These key vLLM's torch.compile cache, whose graphs hold the padding that a method asks for.
    for name in (f"MOE_GEMM_{end}" for end in ("VLLM", "PRECISION", "BACKEND", "QUANTIZE")):
        variables[name] = partial(os.environ.get, name)
    if getattr(envs, "VLLM_RELOAD_MODE", None) == "auto":
        os.environ["VLLM_RELOAD_MODE"] = "layerwise"
    RoutedExperts._get_quant_method = choose_and_offer
