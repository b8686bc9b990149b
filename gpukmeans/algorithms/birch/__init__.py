"""BIRCH k-means: its leader phase, the search for a radius, and its use as a seeding."""
