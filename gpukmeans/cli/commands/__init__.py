"""One module for each command, whose `run(arguments)` returns the exit status."""
