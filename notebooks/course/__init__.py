"""What the notebooks share: sizes that suit the device, recorded GPU timings, and the exercises' checks."""

import warnings

import torch

from course.exercises import check
from course.results import report

__all__ = ["check", "device", "on_gpu", "report", "size"]

device = "cuda" if torch.cuda.is_available() else "cpu"


def size(*, gpu, cpu):
    return gpu if device == "cuda" else cpu


def on_gpu(measure):
    """`measure()`, or None without a GPU: for an experiment that is slow on a CPU, and shows nothing there."""
    return measure() if device == "cuda" else None


# The file and line of a warning would be the package's or a temporary one, which tells a reader nothing.
warnings.formatwarning = lambda message, category, *_: f"{category.__name__}: {message}\n"
