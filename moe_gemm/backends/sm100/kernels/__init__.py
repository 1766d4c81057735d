"""Blackwell's device code. Only `spec` can be imported without loading the compiler."""
