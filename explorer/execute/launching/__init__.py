"""Launches a graph's kernels and the eager ops between them, one by one or as a CUDA graph."""
