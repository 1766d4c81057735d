"""A quantised mixture-of-experts layer on autotuned CuTeDSL kernels.

The names in `__all__` are the public interface; the modules behind them are not.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from moe_gemm.formats.fp8 import FP8Tensor, quantize_fp8
    from moe_gemm.formats.fp12 import FP12Tensor, quantize_fp12
    from moe_gemm.formats.int4 import INT4Tensor, quantize_int4
    from moe_gemm.formats.mxfp4 import MXFP4Tensor, quantize_mxfp4
    from moe_gemm.formats.nvfp4 import NVFP4Tensor, quantize_nvfp4
    from moe_gemm.integrations.transformers import load_pretrained
    from moe_gemm.modules.block import MoEBlock
    from moe_gemm.modules.fused_moe import FusedMoE
    from moe_gemm.modules.linear import Linear
    from moe_gemm.modules.parallel import ParallelMoE
    from moe_gemm.modules.router import Router
    from moe_gemm.ops.activations import GELU, GeGLU, ReLU2, SiLU, SiTU, StepSwiGLU, SwiGLU
    from moe_gemm.settings import TilePolicy
    from moe_gemm.tuning.count_recorder import record_expert_counts

__version__ = "0.2.0.dev0"
__all__ = [
    "GELU",
    "FP8Tensor",
    "FP12Tensor",
    "FusedMoE",
    "GeGLU",
    "INT4Tensor",
    "Linear",
    "MXFP4Tensor",
    "MoEBlock",
    "NVFP4Tensor",
    "ParallelMoE",
    "ReLU2",
    "Router",
    "SiLU",
    "SiTU",
    "StepSwiGLU",
    "SwiGLU",
    "TilePolicy",
    "load_pretrained",
    "quantize_fp8",
    "quantize_fp12",
    "quantize_int4",
    "quantize_mxfp4",
    "quantize_nvfp4",
    "record_expert_counts",
]

# Imported on first use, so that the compile workers start without torch.
_HOMES = {
    "FP8Tensor": "formats.fp8",
    "FP12Tensor": "formats.fp12",
    "FusedMoE": "modules.fused_moe",
    "GELU": "ops.activations",
    "GeGLU": "ops.activations",
    "INT4Tensor": "formats.int4",
    "Linear": "modules.linear",
    "MXFP4Tensor": "formats.mxfp4",
    "MoEBlock": "modules.block",
    "NVFP4Tensor": "formats.nvfp4",
    "ParallelMoE": "modules.parallel",
    "ReLU2": "ops.activations",
    "Router": "modules.router",
    "SiLU": "ops.activations",
    "SiTU": "ops.activations",
    "StepSwiGLU": "ops.activations",
    "SwiGLU": "ops.activations",
    "TilePolicy": "settings",
    "load_pretrained": "integrations.transformers",
    "quantize_fp8": "formats.fp8",
    "quantize_fp12": "formats.fp12",
    "quantize_int4": "formats.int4",
    "quantize_mxfp4": "formats.mxfp4",
    "quantize_nvfp4": "formats.nvfp4",
    "record_expert_counts": "tuning.count_recorder",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
