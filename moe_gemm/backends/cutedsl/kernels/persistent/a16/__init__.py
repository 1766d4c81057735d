"""What the persistent GEMM does with 16-bit activations."""
