"""Benchmarks. `python -m bench` times the library beside its peers."""
