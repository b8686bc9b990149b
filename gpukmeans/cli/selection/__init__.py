"""Decide which columns and rows are clustered, and keep the reason for leaving out each other."""
