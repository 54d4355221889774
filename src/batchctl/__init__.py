"""A self-hosted control plane for batch jobs."""

__version__ = "0.1.0"
