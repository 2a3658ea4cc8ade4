"""Dispatch modes, such as the one that makes every tensor fake."""

from torch.utils._python_dispatch import _disable_current_modes as no_modes

__all__ = ["no_modes"]
