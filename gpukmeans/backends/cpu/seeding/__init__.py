"""The kernels of seeding."""
