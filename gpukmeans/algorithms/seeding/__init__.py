"""Initial centres. `methods` lists the seedings by name."""
