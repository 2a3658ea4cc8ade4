"""Eager, torch.compile and the explorer side by side on the gallery: `python -m explorer.suite --help`."""
