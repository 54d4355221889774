"""Connects a caller to a task: its stdin and terminal, or a program that `batchctl exec` runs beside it."""
