"""Runs traced graphs in place of the program, with its writes, aliasing and autograd."""
