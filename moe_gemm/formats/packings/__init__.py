"""The orders in which kernels read each format's bytes."""
