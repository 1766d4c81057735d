"""The `moe-gemm` command, and the flags that `bench_moe` shares with it."""
