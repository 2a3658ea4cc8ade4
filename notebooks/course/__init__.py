"""What the notebooks share: sizes that suit the device, recorded GPU timings, and the exercises' checks."""

import warnings

import torch

from course import gpt_exercises  # noqa: F401 (it adds its exercises to those of `check`)
from course.exercises import check, is_right
from course.pictures import picture
from course.results import measure, recording, report

__all__ = ["check", "device", "is_right", "measure", "on_gpu", "picture", "recording", "report", "size"]

device = "cuda" if torch.cuda.is_available() else "cpu"


def size(*, gpu, cpu):
    return gpu if device == "cuda" else cpu


def on_gpu(benchmark):
    """`benchmark()`, or None without a GPU: for an experiment that is slow on a CPU, and shows nothing there."""
    return benchmark() if device == "cuda" else None


# The file and line of a warning would be the package's or a temporary one, which tells a reader nothing.
warnings.formatwarning = lambda message, category, *_: f"{category.__name__}: {message}\n"
