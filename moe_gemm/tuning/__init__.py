"""The ops as the tuner sees them, and the dispatcher that remembers its choices."""
