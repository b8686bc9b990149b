"""Seeding, Lloyd and local search, written once in the array API over the backend protocol."""
