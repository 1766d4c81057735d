"""A reader for each format in which checkpoints store a matrix."""
