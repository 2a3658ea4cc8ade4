"""Schedules of our own, for where nvFuser's are slow."""
