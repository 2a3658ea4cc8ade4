"""Keeps a dry run's made-up weights and results from the user's files.

A save begins by emptying or deleting files, before any tensor is seen. So every change waits in an overlay until the
block ends. It is made then, unless it saves made-up tensors, replaces a checkpoint, or may rest on a stand-in.
"""

from __future__ import annotations

import contextlib
import gc
import io
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any, NoReturn
from unittest import mock

from explorer.errors import warn
from explorer.measure.files_held import hide_from_dynamo
from explorer.scratch.deferred import LOGS, Deferred
from explorer.scratch.interception import COMPILERS, Hold, held_in_process, innermost_caller, is_held
from explorer.scratch.overlay import CannotHold, delete_scratch, make_scratch
from explorer.scratch.python_calls import path_of
from explorer.torch_internals.dry.weights import Weights
from explorer.wording import listed

_MOST_NAMED = 8
# They write only caches, downloads and our own results. Each is let through if it is the nearest caller of all these.
_LET_THROUGH = (
    *COMPILERS,
    *("explorer.files", "explorer.view", "torch._dynamo.convert_frame", "torch.hub", "torchvision.datasets.utils"),
    *("huggingface_hub.file_download", "huggingface_hub._snapshot_download", "transformers.dynamic_module_utils"),
    *("datasets", "filelock", "matplotlib.font_manager", "multiprocessing.util", "multiprocessing.heap"),
)
_SAVE = ("torch.serialization", "safetensors", "numpy.lib", "explorer.capture")
_CHECKPOINTS = (".pt", ".pth", ".pth.tar", ".ckpt", ".safetensors", ".bin", ".distcp")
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
def weights_held_back(weights: Weights, stand_ins: Sized) -> Iterator[None]:
    """`stand_ins` grows with each made-up value that the block reads."""
    with contextlib.ExitStack() as stack:
        stack.callback(weights.empty_host_copies)
        if not is_held():  # as under `python -m explorer`
            hide_from_dynamo()
            stack.callback(delete_scratch, scratch := make_scratch())
            overlay = Deferred(scratch)
            stack.push(lambda error, *_: _conclude(overlay, weights, stand_ins, has_failed=error is not None))
            stack.enter_context(held_in_process(_BlocksHold(overlay)))
            stack.enter_context(_temporary_files_deleted())
        yield


@contextlib.contextmanager
def _temporary_files_deleted() -> Iterator[None]:
    """A NamedTemporaryFile keeps the real `os.unlink` as a default argument, and that would miss the overlay."""
    with contextlib.ExitStack() as stack:
        for method in vars(vars(tempfile)["_TemporaryFileCloser"]).values():
            if defaults := getattr(method, "__defaults__", None):
                held = tuple(os.unlink if each == os.unlink else each for each in defaults)
                stack.enter_context(mock.patch.object(method, "__defaults__", held))
        yield


def _conclude(overlay: Deferred, weights: Weights, stand_ins: Sized, *, has_failed: bool) -> None:
    written = set(overlay.written())
    still_open = _open_among(written) if written else []
    for file, _ in still_open:
        file.flush()
    later = (path for path in written if weights.left_at and os.stat(path).st_ctime > weights.left_at - _TICK)
    saved = set(filter(_may_hold_weights, later))
    if saved:
        cause, wanted = "saved tensors whose values are made up", set(filter(_is_result, written - saved))
    elif any(_is_checkpoint(path, has_failed) for path in overlay.replaced()):
        cause, wanted = "would have replaced or deleted a checkpoint", written
    elif stand_ins and overlay.replaced():
        cause, wanted = "read made-up values, which must not replace real ones", written
    else:
        _carry_over(still_open, overlay.apply())
        return
    changed, added = overlay.held_back(), overlay.add_only(wanted)
    _carry_over(still_open, added)
    paths = [path.removeprefix(os.path.join(os.getcwd(), "")) for path in changed if path not in added.values()]
    more = [f"{len(paths) - _MOST_NAMED} more"] if len(paths) > _MOST_NAMED else []
    warn(f"The dry run {cause}, so its changes to these files were held back: {listed([*paths[:_MOST_NAMED], *more])}.")


def _is_result(path: str) -> bool:
    """Whether it is no part of a checkpoint, as a tokenizer's .txt or a trainer's .json is."""
    return bool(_NO_WEIGHTS.match(os.path.basename(path))) or (path.endswith(LOGS) and not path.endswith(".txt"))


def _is_checkpoint(path: str, has_failed: bool) -> bool:
    """A block that failed may have emptied a file of any name, and not yet come to the weights."""
    if os.path.isdir(path):
        return any(name.endswith(_CHECKPOINTS) for *_, names in os.walk(path) for name in names)
    return path.endswith(_CHECKPOINTS) or (has_failed and os.path.isfile(path) and _may_hold_weights(path))


def _may_hold_weights(path: str) -> bool:
    with open(path, "rb") as file:
        sample = file.read(_SAMPLE_BYTES)
    is_binary = b"\0" in sample or sample.startswith(b"\x80")  # as a pickle starts
    is_weights = is_binary or path.endswith(_CHECKPOINTS) or _ROW_OF_STAND_INS.search(sample)
    return bool(is_weights) and not _NO_WEIGHTS.match(os.path.basename(path))


def _open_among(paths: set[str]) -> list[tuple[Any, str]]:
    """The file objects that still write to any of `paths`, each with its path."""
    found = []
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO):
            with contextlib.suppress(Exception):  # it is closed, or wraps an object that has no descriptor
                if each.writable() and (path := path_of(each.fileno())) in paths:
                    found.append((each, path))
    return found


def _carry_over(files: Sequence[tuple[Any, str]], real: Mapping[str, str]) -> None:
    """A file that the block left open, such as a log, goes on in the real one."""
    for descriptor, path in {file.fileno(): path for file, path in files if path in real}.items():
        with open(real[path], "r+b", buffering=0) as file:
            file.seek(os.lseek(descriptor, 0, os.SEEK_CUR))
            os.dup2(file.fileno(), descriptor, inheritable=False)
