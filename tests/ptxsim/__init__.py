"""Runs the PTX that the compiler emits on the CPU, to test it. See docs/internals/checker.md."""
