"""Hopper's grouped GEMM, which decodes NVFP4 weights in registers."""
