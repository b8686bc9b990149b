"""How much memory a job needs, how much is free, and how to split the rows to fit."""
