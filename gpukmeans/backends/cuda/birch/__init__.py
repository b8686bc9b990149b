"""The kernels of BIRCH's leader phase. `leader_phase` is the entry point."""
