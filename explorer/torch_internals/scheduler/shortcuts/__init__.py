"""Ways to reach the same decisions sooner. Each holds in one thread, for one compilation."""
