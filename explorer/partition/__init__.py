"""From graphs to a grouping."""
