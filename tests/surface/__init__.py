"""Reads what releases promise to keep, and compares it with what is recorded in recorded/."""
