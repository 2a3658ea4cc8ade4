"""Checks and times the kernels that could run a partition."""
