"""The family that runs on torch's own operators, on any device."""
