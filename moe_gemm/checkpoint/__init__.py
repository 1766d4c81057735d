"""Reads experts from safetensors checkpoints."""

from moe_gemm.checkpoint.loading import build_layer, resolve_device
from moe_gemm.checkpoint.shares import Rank
from moe_gemm.checkpoint.source import find_experts

__all__ = ["Rank", "build_layer", "find_experts", "resolve_device"]
