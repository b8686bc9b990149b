"""SciPy sparse rows on the CPU. Centres are dense, and labels are those of the dense definition."""
