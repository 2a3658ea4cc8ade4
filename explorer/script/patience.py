"""Tells a script that only infers from one that evaluates before it trains."""

from __future__ import annotations

import functools
import linecache
import re
import sys
import time

from explorer.capture.state.code import owner_of
from explorer.capture.state.holders import Owner

PATIENCE = 60  # seconds of inference, in a script that looks as if it will train
RAN_OUT = f"The script looks as if it trains, but ran no backward pass in {PATIENCE} s of inference."
_TRAINS = re.compile(r"\.backward\(|autograd\.grad\(|Trainer\b|\.fit\(")


class Patience:
    def __init__(self) -> None:
        self._first_call: float | None = None
        self.has_run_out = False

    def expects_training(self, *, has_optimizer: bool) -> bool:
        """Ask at each call of a model, until there has been a backward pass."""
        self._first_call = self._first_call or time.monotonic()
        if not (has_optimizer or self._mentions_training):
            return False
        self.has_run_out = time.monotonic() - self._first_call > PATIENCE
        return not self.has_run_out

    @functools.cached_property
    def _mentions_training(self) -> bool:
        files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
        own = (file for name, file in files.items() if file and owner_of(name, file) is Owner.USER)
        return any(_TRAINS.search(line) for file in own if file.endswith(".py") for line in linecache.getlines(file))
