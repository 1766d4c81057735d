"""The persistent GEMM for weights in registers. A family adds the main loop."""
