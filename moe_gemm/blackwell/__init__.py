"""The host side of `kernels.sm100`: tactics, their cost, and data layouts."""
