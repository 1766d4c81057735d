"""The warp-MMA family: that of sm_120 and sm_121, which other GPUs run on request."""
