"""Puts the layer into other libraries' models."""
