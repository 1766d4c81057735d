"""Reads experts from safetensors checkpoints, and checks them."""

from moe_gemm.checkpoint.command import add_command
from moe_gemm.checkpoint.loading import build_layer, find_experts, resolve_device
from moe_gemm.checkpoint.shares import Rank

__all__ = ["Rank", "add_command", "build_layer", "find_experts", "resolve_device"]
