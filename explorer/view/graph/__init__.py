"""Folds a grouped graph, lays it out and draws it."""
