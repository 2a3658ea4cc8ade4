"""Traces a call into functional forward and backward graphs."""
