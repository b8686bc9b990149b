"""The fit for large data. `anneal` is the entry point, and `regions` that for huge k."""
