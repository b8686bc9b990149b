"""Checks that the kernels are right on this very GPU, before they serve a fit."""
