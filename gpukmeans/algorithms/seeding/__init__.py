"""Initial centres. `methods.py` lists the seedings by name."""
