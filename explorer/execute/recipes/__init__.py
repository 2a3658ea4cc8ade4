"""Cuts a partition's recipe out of its graph, and simplifies it."""
