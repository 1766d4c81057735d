"""Blackwell's W4A4 GEMM, on block-scaled tcgen05 MMA."""
