"""Reads the command line, and completes it."""
