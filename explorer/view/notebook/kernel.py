"""The cell that is running, and work and interrupts between cells. Outside a Jupyter kernel these do nothing."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Callable
from typing import Any

from IPython import get_ipython

QUIET_SECONDS = 0.3  # longer than the gap between two cells of Run All
PAUSE_SECONDS = 0.01  # between steps, for a cell that is waiting


def main_loop() -> asyncio.AbstractEventLoop | None:
    """Cells run on this loop, so nothing else on it overlaps one."""
    kernel: Any = getattr(get_ipython(), "kernel", None)
    return getattr(getattr(kernel, "io_loop", None), "asyncio_loop", None)


def current_request() -> dict[str, Any]:
    """What the notebook sent with the cell that is running: its "cellId", and the "deletedCells" since the last."""
    kernel: Any = getattr(get_ipython(), "kernel", None)
    return kernel.get_parent().get("metadata", {}) if main_loop() else {}  # type: ignore[no-any-return]


def when_idle(step: Callable[[], bool]) -> None:
    """Call `step` for as long as it returns True, whenever no cell has run for a moment."""

    def tick(cells: int | None) -> None:
        count = shell.execution_count
        if loop and (cells != count or step()):
            loop.call_later(PAUSE_SECONDS if cells == count else QUIET_SECONDS, tick, count)

    shell: Any = get_ipython()
    if loop := main_loop():
        loop.call_soon_threadsafe(tick, None)


def on_idle_interrupt(callback: Callable[[], None]) -> None:
    """The kernel ignores an interrupt between cells. In a cell it puts up its own handler, and then ours again."""

    def install(loop: asyncio.AbstractEventLoop) -> None:
        if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
            signal.signal(signal.SIGINT, lambda *_: loop.call_soon_threadsafe(callback))

    if loop := main_loop():
        loop.call_soon_threadsafe(install, loop)
