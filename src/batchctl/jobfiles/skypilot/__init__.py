"""Translates the task files of SkyPilot."""
