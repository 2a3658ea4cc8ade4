"""What reaches under nvFuser's Python bindings."""
