"""Starts processes, finds out which attempt each belongs to, signals them and limits their memory."""
