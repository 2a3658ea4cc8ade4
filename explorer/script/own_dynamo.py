"""Keeps our own use of Dynamo from showing in a script, which may never have asked for it."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch.distributions import Bernoulli, Distribution


def hide_dynamos_warnings() -> None:
    """They are about graph breaks, which the report lists."""
    warnings.filterwarnings("ignore", category=UserWarning, message="Dynamo ")


@contextlib.contextmanager
def distributions_unchecked() -> Iterator[None]:
    """Dynamo turns their checks off for good. An eager step has them, and each waits for the GPU."""
    were_checked = _are_checked()
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(were_checked)


def _are_checked() -> bool:
    """Torch has no public way to ask."""
    try:
        Bernoulli(torch.full((), 2.0, device="cpu"))
    except ValueError:
        return True
    return False
