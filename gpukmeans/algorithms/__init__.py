"""The k-means methods, written once in the array API over `backends/protocol.py`.

Start at `kmeans.py`, which chooses the method of a fit, and at `lloyd.py`, which every method uses.
docs/algorithms.md describes them for users.

A function named `..._needs` lists what a method holds beside the rows, for the memory budget.
"""
