"""Which task is next, and where there is room for it."""
