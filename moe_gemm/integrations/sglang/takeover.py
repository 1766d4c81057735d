"""Decides whether we can serve under a server's arguments, and attaches to its layers."""

import functools
import inspect
import logging
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import torch

from moe_gemm.integrations.serving.startup_report import StartupReport, UnsupportedError
from moe_gemm.integrations.sglang import internals
from moe_gemm.integrations.sglang.layer_config import name_of
from moe_gemm.integrations.sglang.routed_scaling import constructing_code

_PLAIN_LOADERS = (
    "auto",
    "dummy",
    "fastsafetensors",
    "instanttensor",
    "mistral",
    "npcache",
    "pt",
    "runai_streamer",
    "safetensors",
)
_ADMITTED_VALUES: dict[str, tuple[object, ...]] = {
    # These need something of the kernels.
    "enable_lora": (None, False),
    "lora_paths": (None, []),
    "enable_layernorm_sp": (False,),
    "enable_single_batch_overlap": (False,),
    "moe_a2a_backend": ("none", "deepep"),
    "speculative_moe_a2a_backend": (None, "none", "deepep"),
    # These read, write or move the weights without telling the layer.
    "cpu_offload_gb": (0,),
    "cuda_graph_persistence": (None,),
    "dwdp_size": (1,),
    "elastic_ep_backend": (None, "none"),
    "enable_memory_saver": (False,),
    "enable_nvidia_megakernel": (False,),
    "enable_paged_experts": (False,),
    "kt_weight_path": (None,),
    "load_format": _PLAIN_LOADERS,
    "offload_group_size": (-1, 0),
    "startup_weight_load_mode": ("serial",),
    "weight_cache_mode": ("off",),
}
_QUANTIZATIONS = (
    None,
    "auto-round",
    "awq",
    "awq_marlin",
    "compressed-tensors",
    "fp8",
    "gptq_marlin",
    "modelopt",
    "modelopt_fp4",
    "modelopt_fp8",
    "modelopt_mixed",
    "mxfp4",
)
_MODELS_TIED_TO_KERNELS = (
    # These hold on to the loaded tensors, for the balancer.
    "BailingMM",
    "BailingMoEFor",
    "BailingMoeFor",
    "BailingMoeV2For",
    "Sarvam",
    # These call kernels of their own, or insist on one of SGLang's.
    "Beam",
    "Ergo",
    "Flint",
    "Inkling",
    "MuseSpark",
    "Nemotron4",
)


def take_over(models: set[str]) -> None:
    """Has SGLang offer us each MoE layer of `models`, which are `target`, `draft` or both."""
    startup_report = StartupReport("SGLang", logging.getLogger(__name__))
    try:
        if reason := _obstacle():
            startup_report.decline("this model's experts", reason)
        else:
            _attach(startup_report, models)
    except internals.MOVED as cause:
        startup_report.hooks_moved(version("sglang"), internals.TESTED_VERSION, repr(cause))


def _obstacle() -> str | None:
    arguments = internals.get_context().resolved_server_args_dict()
    for name, admitted in _ADMITTED_VALUES.items():
        if (value := arguments[name]) not in admitted:
            flag = f"--{name.replace('_', '-')}"
            return f"it does not work with {flag if value is True else f'{flag} {value}'}"
    if not internals.get_platform().is_cuda:
        return "SGLang is not running on an NVIDIA GPU"
    model = internals.process_model_config()
    if model.quantization not in _QUANTIZATIONS:
        return f"it does not read {model.quantization} weights"
    architecture = model.hf_config.architectures[0]
    if architecture.startswith(_MODELS_TIED_TO_KERNELS):
        return f"SGLang's code for {architecture} is tied to its own kernels"
    return None


def _attach(startup_report: StartupReport, models: set[str]) -> None:
    internals.import_all()
    from moe_gemm.integrations.sglang.method import MoeGemmMethod  # noqa: PLC0415

    layer_init = internals.FusedMoE.__init__
    if "quant_method" not in inspect.signature(layer_init).parameters:
        raise AttributeError("FusedMoE takes no quant_method")
    server_args = internals.get_context().server_args

    @functools.wraps(layer_init)
    def offering_init(self: Any, *args: Any, **kwargs: Any) -> None:
        construct = functools.partial(layer_init, self, *args, **kwargs)
        # A process can go on to serve under other arguments.
        if internals.get_context().server_args is server_args:
            code = constructing_code(self, inspect.currentframe())
            method = MoeGemmMethod(startup_report, models, code, kwargs.get("quant_method"))
            if _try_to_take(self, construct, method, startup_report):
                return
        construct()

    # SGLang's registry of hooks would only log a failure.
    internals.FusedMoE.__init__ = offering_init


def _try_to_take(
    layer: Any, construct: Callable[..., None], method: Any, startup_report: StartupReport
) -> bool:
    """Constructs a layer around our method, or leaves it blank for SGLang to construct anew.

    Under `auto` the parameters have the checkpoint's layout. That choice holds only in here, so a
    layer that we decline, and all the rest of the model, meet the backend that SGLang chose.
    """
    blank = dict(vars(layer))
    try:
        with internals.under_auto_backend():
            construct(quant_method=method)
        method.make_dispatcher(layer)
    except UnsupportedError as reason:
        if method.is_offered(layer):
            startup_report.decline(name_of(layer), reason)
    except internals.MOVED as cause:
        startup_report.hooks_moved(version("sglang"), internals.TESTED_VERSION, repr(cause))
    else:
        startup_report.expect()
        return True
    vars(layer).clear()
    vars(layer).update(blank)
    torch.cuda.empty_cache()
    return False
