"""Puts replies and errors into words and tables."""
