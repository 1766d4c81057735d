"""An NVFP4 mixture-of-experts layer on autotuned CuTeDSL kernels.

The names in `__all__` are the public interface; the modules behind them are not.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from moe_gemm.activations import GeGLU, ReLU2, SwiGLU
    from moe_gemm.block import MoEBlock
    from moe_gemm.count_recorder import record_expert_counts
    from moe_gemm.layer import FusedMoE
    from moe_gemm.linear.module import Linear
    from moe_gemm.nvfp4 import NVFP4Tensor, quantize_nvfp4
    from moe_gemm.parallel import ParallelMoE
    from moe_gemm.pretrained import load_pretrained
    from moe_gemm.router import Router
    from moe_gemm.settings import TilePolicy

__version__ = "0.1.0"
__all__ = [
    "FusedMoE",
    "GeGLU",
    "Linear",
    "MoEBlock",
    "NVFP4Tensor",
    "ParallelMoE",
    "ReLU2",
    "Router",
    "SwiGLU",
    "TilePolicy",
    "load_pretrained",
    "quantize_nvfp4",
    "record_expert_counts",
]

# Imported on first use, so that the compile workers start without torch.
_HOMES = {
    "FusedMoE": "layer",
    "GeGLU": "activations",
    "Linear": "linear.module",
    "MoEBlock": "block",
    "NVFP4Tensor": "nvfp4",
    "ParallelMoE": "parallel",
    "ReLU2": "activations",
    "Router": "router",
    "SwiGLU": "activations",
    "TilePolicy": "settings",
    "load_pretrained": "pretrained",
    "quantize_nvfp4": "nvfp4",
    "record_expert_counts": "count_recorder",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
