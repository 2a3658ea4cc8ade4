"""Explanations that read our partitioner's log, or run it again. Only `explain/reasons.py` imports them."""
