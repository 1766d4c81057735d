"""Device code that multiplies with `mma.sync`, a warp at a time."""
