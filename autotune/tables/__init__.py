"""The files that the tuner reads and writes: tuned tables and recorded shapes."""
