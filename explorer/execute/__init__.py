"""From partitions to a callable, through one small executor interface."""
