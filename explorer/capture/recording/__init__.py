"""Watches one real call."""
