"""Example workloads and models."""

from explorer.gallery.models import MODELS
from explorer.gallery.workloads import WORKLOADS

__all__ = ["MODELS", "WORKLOADS"]
