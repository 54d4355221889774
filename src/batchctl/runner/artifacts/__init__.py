"""Collects an attempt's artifacts when it ends."""
