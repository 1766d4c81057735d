"""The Triton kernels, and how they are compiled ahead of time and launched."""
