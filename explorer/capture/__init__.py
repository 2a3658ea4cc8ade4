"""From a callable and its inputs to functional aten graphs."""
