"""What the persistent GEMM does with 8-bit activations."""
