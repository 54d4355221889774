"""Makes jobs of the flags and a job file, for `submit` and `run`. `sending` is the way in."""
