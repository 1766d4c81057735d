"""Shared device code. Only the spec modules can be imported without loading the compiler."""
