"""The `bench_moe` command. It has no Python interface."""
