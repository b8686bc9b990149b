"""What a fitted model says about rows: labels, distances, neighbours and a description."""
