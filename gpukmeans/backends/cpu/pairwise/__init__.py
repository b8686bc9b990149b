"""Exact distances, and their reductions over groups of rows."""
