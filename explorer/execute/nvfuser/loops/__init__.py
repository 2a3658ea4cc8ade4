"""Turns a partition that reduces into plain loop nests, with no views left inside."""
