"""BIRCH k-means: the leader phase as a seeding, and the choice of its radius."""
