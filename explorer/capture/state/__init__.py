"""Finds, watches and checks the Python state that a program reads, so that a trace is used only while it holds."""
