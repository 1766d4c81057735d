"""Every import from vLLM, and every use of its private names.

A name that has moved raises `ImportError` or `AttributeError`.
"""

import inspect
import os
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import all2all_utils, modular_kernel
from vllm.model_executor.layers.fused_moe import topk_weight_and_reduce as reductions
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.fp8 import pad_tp_shard_to_weight_blocks
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.utils.torch_utils import set_default_torch_dtype

MethodBase: Any = FusedMoEMethodBase
ModularExperts: Any = modular_kernel.FusedMoEExpertsModular
Kernel = modular_kernel.FusedMoEKernel
STANDARD = modular_kernel.FusedMoEActivationFormat.Standard
BATCHED = modular_kernel.FusedMoEActivationFormat.BatchedExperts
AlreadyReduced = reductions.TopKWeightAndReduceNoOP
ReducedByDispatcher = reductions.TopKWeightAndReduceDelegate
unquantized_inputs = FusedMoEQuantConfig.make
dispatched_hidden_size = all2all_utils.maybe_roundup_layer_hidden_size
current_config = get_current_vllm_config
default_dtype = set_default_torch_dtype
_make_dispatcher = all2all_utils.maybe_make_prepare_finalize


def is_batch_invariant() -> bool:
    """Whether a token's result must not depend on the rest of its batch."""
    return bool(envs.VLLM_BATCH_INVARIANT)


def reloads_directly() -> bool:
    """Whether new weights are written over the loaded ones, which we free. Since vLLM 0.35."""
    return getattr(envs, "VLLM_RELOAD_MODE", None) == "direct"


def dispatcher(module: Any) -> Any:
    """What moves a layer's tokens between ranks, and back. It sends them unquantised."""
    return _make_dispatcher(
        module.moe_config,
        unquantized_inputs(),
        routing_tables=module._expert_routing_tables(),
        allow_new_interface=True,
    )


def load_whole_blocks(method: Any) -> None:
    """Has FP8 shards padded to whole blocks of scales, where vLLM would cut the blocks finer."""
    pad_tp_shard_to_weight_blocks(method.moe, method.weight_block_size)
    method.weight_scale_refine, method.moe_block_shape = None, method.weight_block_size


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
    """`offer` gets each module of experts and vLLM's method for it, and gives the one to use."""
    # `register_oot` would miss the subclasses that some models, such as GPT-OSS, bring.
    choose = RoutedExperts._get_quant_method

    @wraps(choose)
    def choose_and_offer(module: Any, *args: Any, **kwargs: Any) -> Any:
        return offer(module, choose(module, *args, **kwargs))

    variables = envs.environment_variables
    # These key vLLM's torch.compile cache, whose graphs hold the padding that a method asks for.
    for name in (f"MOE_GEMM_{end}" for end in ("VLLM", "PRECISION", "BACKEND", "QUANTIZE")):
        variables[name] = partial(os.environ.get, name)
    if getattr(envs, "VLLM_RELOAD_MODE", None) == "auto":
        os.environ["VLLM_RELOAD_MODE"] = "layerwise"
    RoutedExperts._get_quant_method = choose_and_offer
