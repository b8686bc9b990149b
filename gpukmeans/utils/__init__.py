"""Small helpers that know nothing of k-means."""
