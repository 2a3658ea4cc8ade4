"""From a grouping to bytes and memory."""
