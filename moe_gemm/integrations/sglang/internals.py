"""Every name that the plug-in takes from SGLang. Each is imported on first use."""

import sys
from contextlib import AbstractContextManager
from pkgutil import resolve_name
from typing import Any, cast

TESTED_VERSION = "1.0.1"
PUBLISH = "sglang.srt.runtime_context.publish"

_NAMES_BY_MODULE = {
    "arg_groups.choices": ("add_moe_runner_backend_choices",),
    "arg_groups.overrides": ("declare_resolution",),
    "arg_groups.resolution_hooks": ("register_resolution_hook",),
    "distributed.device_communicators.pynccl_allocator": ("use_symmetric_memory",),
    "environ": ("envs",),
    "layers.deep_gemm_wrapper": ("entrypoint",),
    "layers.dp_attention": ("is_allocation_symmetric",),
    "layers.moe.ep_moe.layer": ("DeepEPMoE",),
    "layers.moe.fused_moe_triton.layer": ("FusedMoE", "create_moe_dispatcher"),
    "layers.moe.token_dispatcher.deepep": ("DeepEPLLCombineInput", "DeepEPNormalCombineInput"),
    "layers.moe.token_dispatcher.standard": ("StandardCombineInput",),
    "layers.moe.utils": (
        "MoeRunnerBackend",
        "current_moe_backends",
        "get_deepep_mode",
        "get_moe_a2a_backend",
        "get_moe_runner_backend",
        "is_tbo_enabled",
    ),
    "layers.quantization.base_config": ("FusedMoEMethodBase",),
    "layers.quantization.compressed_tensors.compressed_tensors": (
        "CompressedTensorsConfig",
        "CompressedTensorsW8A8Fp8MoE",
    ),
    "layers.quantization.unquant": ("UnquantizedFusedMoEMethod",),
    "plugins.hook_registry": ("HookRegistry", "HookType"),
    "runtime_context": (
        "cutedsl_moe_max_num_tokens",
        "get_context",
        "get_exec",
        "get_model",
        "get_parallel",
        "get_platform",
        "max_prefill_buffer_tokens",
        "process_model_config",
    ),
}
_HOMES = {name: f"srt.{home}" for home, names in _NAMES_BY_MODULE.items() for name in names} | {
    "sglang_per_token_group_quant_fp8": "kernels.ops.quantization.fp8_kernel",
}

MOVED = (AttributeError, ImportError, KeyError)
"""What the use of a name that SGLang no longer has raises."""

BACKEND_FIELDS = {
    "target": ("moe_runner_backend", "_moe_runner_backend_explicitly_set"),
    "draft": ("speculative_moe_runner_backend", "_speculative_moe_runner_backend_explicitly_set"),
}
"""For each of a server's models: the argument, and the mark that the operator gave it."""
ALIAS_STEP = "handle_mega_moe"
"""Where SGLang resolves an alias of its own, before any step reads the backend."""
FOR_ALL_EXPERTS = "_sglang_require_global_experts"
"""Marks a parameter into which the loader writes the other ranks' experts too."""
EXPORT_REFUSAL = "_weight_export_error"
"""The attribute of a layer that keeps SGLang from saving its weights or sending them away."""
FOLDING_FLAG = "should_fuse_routed_scaling_factor_in_topk"
"""The attribute of a layer that tells the model to scale the top-k weights."""


_names: Any = sys.modules[__name__]
"""This module, through which its own functions reach the names that are imported late."""


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = resolve_name(f"sglang.{_HOMES[name]}:{name}")
    return value


def import_all() -> None:
    """Raises one of `MOVED` now, so that nothing is missed once weights are loaded."""
    for name in _HOMES:
        __getattr__(name)


def under_auto_backend() -> AbstractContextManager[Any]:
    """In this context, SGLang takes the present model's MoE backend for `auto`."""
    backends, auto = _names.current_moe_backends(), _names.MoeRunnerBackend.AUTO
    fields = {name: getattr(backends, name) for name in backends.__struct_fields__}
    fields |= {"runner_backend": auto, "runner_backend_explicit": False}
    model = _names.get_model()
    return cast(AbstractContextManager[Any], model.override(moe_backends=type(backends)(**fields)))


def route_to_method(layer: Any) -> None:
    """Makes the DeepEP layer call its method, as it does for the kernels that it knows."""
    layer.deprecate_flag = True


def deepep_modes(dispatcher: Any) -> tuple[list[Any], list[Any]]:
    """The objects that dispatch in DeepEP's normal and low-latency modes, for each microbatch."""
    inners = dispatcher._inners
    return (
        [inner._normal_dispatcher for inner in inners if inner.deepep_mode.enable_normal()],
        [each._low_latency_dispatcher for each in inners if each.deepep_mode.enable_low_latency()],
    )


def set_weight_loader(parameter: Any, loader: Any) -> None:
    """SGLang's own classes of parameters keep it behind a read-only property."""
    name = "_weight_loader" if hasattr(parameter, "_weight_loader") else "weight_loader"
    setattr(parameter, name, loader)


def sms_for_gemms() -> int | None:
    """Two-batch overlap keeps SMs free for DeepEP by limiting DeepGEMM, whose limit we follow."""
    wrapper = _names.entrypoint
    is_limited = _names.is_tbo_enabled() and wrapper.ENABLE_JIT_DEEPGEMM
    return cast(int, wrapper.deep_gemm.get_num_sms()) if is_limited else None


class RestoredForEveryUpdate:
    """A method without this is not asked to restore its weights before an update over IPC."""

    def _stages_deepgemm_scales(self) -> bool:
        return True
