"""Compiles kernels in worker processes, and caches the objects."""
