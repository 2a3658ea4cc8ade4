"""Runs a script as it is, records one of its steps, and stops it."""
