"""Measures batchctl beside its peers. docs/benchmarks.md has the methods."""
