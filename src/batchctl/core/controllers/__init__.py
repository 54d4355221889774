"""Keeps jobs in line with what users have declared. `controller` says what a controller is."""
