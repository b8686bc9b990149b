"""Second fits, for data on which the first one ends in a poor local minimum."""
