"""The kernels for up to eight tokens, which need no sort."""
