"""Has an executor build each partition's kernel."""
