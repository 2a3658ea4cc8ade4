"""The values that every stage shares: op, tensor spec, source line, recipe."""
