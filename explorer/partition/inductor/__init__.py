"""Inductor's decisions as a grouping of the program's own ops."""
