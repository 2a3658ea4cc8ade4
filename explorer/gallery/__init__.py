"""Example workloads and models."""
