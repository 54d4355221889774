"""Makes jobs of the flags and a job file, for `submit` and `run`. `sending` and `dry_run` are the ways in."""
