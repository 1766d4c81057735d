"""Hopper's W4A16 grouped GEMM."""
