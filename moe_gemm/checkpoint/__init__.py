"""Reads experts from safetensors checkpoints, and checks them."""

from moe_gemm.checkpoint.command import add_command
from moe_gemm.checkpoint.loading import load_layer

__all__ = ["add_command", "load_layer"]
