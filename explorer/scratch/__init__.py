"""Sends a program's writes to a scratch folder. Nothing here imports torch, so any process can load it at once."""
