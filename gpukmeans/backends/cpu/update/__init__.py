"""The update step: exact sums by cluster, and the centres that follow from them."""
