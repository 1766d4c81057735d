"""The host side of `kernels.sm90`: tactics, their cost, and data layouts."""
