"""Loads a checkpoint into its Hugging Face transformers model, around our experts."""

from moe_gemm.integrations.transformers.pretrained import load_pretrained

__all__ = ["load_pretrained"]
