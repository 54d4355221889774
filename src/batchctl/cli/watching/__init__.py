"""Stays with jobs while they run, for `run`, `wait` and `logs`."""
