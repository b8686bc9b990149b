"""Random jobs on every backend, checked against the promises. `python -m tests.stress --help`."""
