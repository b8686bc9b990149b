"""SciPy sparse rows on the CPU. Centres are dense, and labels equal those of the dense backends."""
