"""What the notebooks share: sizes that suit the device, recorded GPU timings, and the exercises' checks."""

import warnings

import torch

from course.exercises import check
from course.results import report

__all__ = ["check", "device", "report", "size"]

device = "cuda" if torch.cuda.is_available() else "cpu"


def size(*, gpu, cpu):
    return gpu if device == "cuda" else cpu


# The file and line of a warning would be the package's or a temporary one, which tells a reader nothing.
warnings.formatwarning = lambda message, category, *_: f"{category.__name__}: {message}\n"
