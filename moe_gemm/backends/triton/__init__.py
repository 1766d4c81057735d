"""The Triton family, for any GPU from sm_80 up."""
