"""Hopper's CuTeDSL family."""
