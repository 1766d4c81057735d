"""The commands that tune, audit and merge tables, and the workers that they run."""
