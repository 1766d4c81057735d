"""Checks of the kernels on the GPU at hand, and of the installation."""
