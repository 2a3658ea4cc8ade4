"""Runs torch.compile's back end as far as its generated source, and writes down what it decided."""
