"""The kernel families. Each has a folder, with its device code in `kernels`."""
