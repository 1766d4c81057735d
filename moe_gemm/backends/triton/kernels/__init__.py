"""Triton device code, with its compiler worker and its launcher."""
