"""From a grouping to sentences: why, cuts, remedies, replay."""
