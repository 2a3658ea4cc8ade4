"""Inductor's records as sentences. They claim no more than Inductor said or did."""
