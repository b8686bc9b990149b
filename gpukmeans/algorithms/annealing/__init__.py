"""The fit for large data. `anneal.py` is the entry point, and `regions.py` the one for huge k."""
