"""Local search after Lloyd: centre swaps and Hartigan moves. `refine` is the entry point."""
