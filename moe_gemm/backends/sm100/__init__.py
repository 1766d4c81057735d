"""Blackwell's CuTeDSL family."""
