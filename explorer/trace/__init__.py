"""A torch.profiler trace: read, summed up by step, and placed on a plan."""
