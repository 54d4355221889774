"""The table of a job's parameters and results: its rows, the filter of `where`, and sorting."""
