"""Local search after Lloyd: swaps, relaxation and Hartigan moves. It starts in `refine.py`."""
