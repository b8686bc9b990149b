"""The public functions: check the arguments, place the rows, run an algorithm, wrap the result."""
