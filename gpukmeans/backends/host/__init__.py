"""Sequential solvers that run on the CPU, whichever device holds the rows."""
