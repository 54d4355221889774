"""Metrics, and the server's own log."""
