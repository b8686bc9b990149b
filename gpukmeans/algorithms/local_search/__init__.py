"""Local search after Lloyd: centre swaps and Hartigan moves. `refine.py` is the entry point."""
