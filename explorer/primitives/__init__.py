"""From an aten op to its primitives, or the reason that it has none."""
