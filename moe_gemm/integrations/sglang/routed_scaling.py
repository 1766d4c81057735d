"""Decides who multiplies by a model's routed scaling factor, so that it counts exactly once.

A model that gives the factor to its MoE layer expects the kernel to apply it. Under DeepEP no
kernel does, and only some models make up for that. But SGLang's models also ask the layer whether
their router should fold the factor into the top-k weights, and then apply it nowhere else. That is
right under every dispatcher, and it costs no launch.
"""

import traceback
from types import CodeType, FrameType
from typing import Any

from moe_gemm.integrations.serving.startup_report import UnsupportedError
from moe_gemm.integrations.sglang import internals


def constructing_code(layer: Any, frame: FrameType | None) -> CodeType:
    """The model's function that is making a layer, given a frame of the layer's `__init__`."""
    callers = (caller for caller, _ in traceback.walk_stack(frame))
    return next(caller for caller in callers if caller.f_locals.get("self") is not layer).f_code


def folds_into_top_k(layer: Any, model_code: CodeType) -> bool:
    """Whether the model's router applies the factor. Raises `UnsupportedError` if nobody may."""
    if layer.moe_runner_config.routed_scaling_factor in (None, 1):
        return False
    if internals.FOLDING_FLAG not in (*model_code.co_names, *model_code.co_consts):
        if internals.get_moe_a2a_backend().is_deepep():
            raise UnsupportedError(
                "it cannot tell whether this model applies its routed scaling factor under DeepEP"
            )
        return False
    # DeepSeek-V4's hash router refuses to fold beside a fused shared expert. That model applies
    # the factor itself under DeepEP.
    hashes = getattr(internals.process_model_config().hf_text_config, "num_hash_layers", 0)
    return not (hashes and layer.num_fused_shared_experts)
