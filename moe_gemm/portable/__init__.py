"""Tactics and pipelines on the Triton kernels, for any GPU from sm_80 up."""
