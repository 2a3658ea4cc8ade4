"""From callables to timings: times, kernels, bytes, errors and hardware."""
