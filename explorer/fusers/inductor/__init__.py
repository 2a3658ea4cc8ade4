"""torch.compile's own decisions, read from Inductor's scheduler."""
