"""The commit loop, and what reads and waits beside it."""
