"""Keeps a dry run's made-up weights from the user's files.

A save begins by emptying or deleting files, before any tensor is seen. So every change waits in an overlay until the
block ends. It is made then, unless the block saved weights.
"""

from __future__ import annotations

import contextlib
import gc
import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

from explorer.errors import warn
from explorer.measure.files_held import hide_from_dynamo
from explorer.scratch.deferred import Deferred
from explorer.scratch.interception import COMPILERS, Hold, held_in_process, innermost_caller, is_held
from explorer.scratch.overlay import CannotHold, delete_scratch, make_scratch
from explorer.scratch.python_calls import path_of
from explorer.torch_internals.dry.weights import Weights
from explorer.wording import counted, listed

_MOST_NAMED = 8
# They write only caches, downloads and our own results. Each is let through if it is the nearest caller of all these.
_LET_THROUGH = (
    *COMPILERS,
    *("explorer.files", "explorer.view", "torch._dynamo.convert_frame", "torch.hub", "torchvision.datasets.utils"),
    *("huggingface_hub.file_download", "huggingface_hub._snapshot_download", "transformers.dynamic_module_utils"),
    *("datasets", "filelock", "matplotlib.font_manager", "multiprocessing.util", "multiprocessing.heap"),
)
_SAVE = ("torch.serialization", "safetensors", "numpy.lib", "explorer.capture")
_NO_WEIGHTS = re.compile(r".*(\.(png|jpe?g|gif|pdf|svg|mp4|wav|db|sqlite3?)$|tfevents)", re.IGNORECASE)
_ROW_OF_STAND_INS = re.compile(rb"([01]\.0+(e\+00)?[\s,\[\]]+){8}")
_SAMPLE_BYTES = 1 << 16
_REPLACE_OR_DELETE = ("open", "os.truncate", "os.remove", "os.rename")  # audit events
_TICK = 2  # seconds: the coarsest that a file system keeps time


class _BlocksHold(Hold):
    def applies(self) -> bool:
        return innermost_caller((*_SAVE, *_LET_THROUGH)) not in _LET_THROUGH

    def check(self, event: str, args: tuple[Any, ...]) -> None:
        if event in _REPLACE_OR_DELETE and not (event == "open" and args[2] & os.O_APPEND):
            super().check(event, args)

    def refuse(self, error: CannotHold) -> NoReturn:
        raise CannotHold(f"A dry run holds back writes, so that no checkpoint is replaced. {error} Do that outside it.")


@contextlib.contextmanager
def weights_held_back(weights: Weights) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(weights.empty_host_copies)
        if not is_held():  # as under `python -m explorer`
            hide_from_dynamo()
            stack.callback(delete_scratch, scratch := make_scratch())
            stack.callback(_conclude, overlay := Deferred(scratch), weights)
            stack.enter_context(held_in_process(_BlocksHold(overlay)))
        yield


def _conclude(overlay: Deferred, weights: Weights) -> None:
    written = set(overlay.written())
    still_open = _open_among(written) if written else []
    for file, _ in still_open:
        file.flush()
    since = (path for path in written if weights.left_at and os.stat(path).st_ctime > weights.left_at - _TICK)
    if not any(map(_may_hold_weights, since)):
        _carry_over(still_open, overlay.apply())
        return
    paths = [os.path.relpath(path) if path.startswith(os.getcwd()) else path for path in overlay.held_back()]
    overlay.discard()
    more = [f"{len(paths) - _MOST_NAMED} more"] if len(paths) > _MOST_NAMED else []
    warn(
        f"The dry run saved weights, which are made up, so its changes to {counted(len(paths), 'file')} were held "
        f"back: {listed([*paths[:_MOST_NAMED], *more])}."
    )


def _may_hold_weights(path: str) -> bool:
    with open(path, "rb") as file:
        sample = file.read(_SAMPLE_BYTES)
    is_binary = b"\0" in sample or sample.startswith(b"\x80")  # as a pickle starts
    return not _NO_WEIGHTS.match(os.path.basename(path)) and bool(is_binary or _ROW_OF_STAND_INS.search(sample))


def _open_among(paths: set[str]) -> list[tuple[Any, str]]:
    """The file objects that still write to any of `paths`, each with its path."""
    found = []
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO):
            with contextlib.suppress(OSError, ValueError):  # it is closed, or has no descriptor
                if each.writable() and (path := path_of(each.fileno())) in paths:
                    found.append((each, path))
    return found


def _carry_over(files: Sequence[tuple[Any, str]], real: Mapping[str, str]) -> None:
    """A file that the block left open, such as a log, goes on in the real one."""
    for descriptor, path in {file.fileno(): path for file, path in files}.items():
        with open(real[path], "r+b", buffering=0) as file:
            file.seek(os.lseek(descriptor, 0, os.SEEK_CUR))
            os.dup2(file.fileno(), descriptor, inheritable=False)
