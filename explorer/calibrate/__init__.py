"""`python -m explorer.calibrate`: times each class of kernel on this GPU, and fits the cost model to it."""
