"""Everything that needs a real GPU. `python -m bench.hardware` does it all, in one report."""
