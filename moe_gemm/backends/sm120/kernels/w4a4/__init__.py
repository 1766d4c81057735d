"""What the persistent GEMM does when weights and tokens both stay in NVFP4."""
