"""Small kernels that run parts of the Blackwell GEMM, unchanged, on Hopper."""
