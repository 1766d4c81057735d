"""A tuned dense GEMM, for routers and shared experts."""
