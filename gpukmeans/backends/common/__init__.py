"""Definitions in the array API, and the scalar rules that both devices compile."""
