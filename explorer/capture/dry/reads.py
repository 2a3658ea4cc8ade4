"""The places where a script read a value that nobody computed, and whether a branch or a shape rested on it."""

from __future__ import annotations

import dis
import functools
import linecache
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

from torch import fx

from explorer.capture.dry.uses import Read, uses_of
from explorer.capture.dynamo.graph import dynamo_origin
from explorer.capture.state.code import is_capturing, is_users, owner_of
from explorer.capture.state.holders import Owner
from explorer.graph.origin import Origin, is_torchs
from explorer.torch_internals.dynamo import is_scaffolding

_RECORDS = str(Path(__file__).parents[2] / "step")
_GRAPH = "<eval_with"  # how fx names the code of a graph
_PASSES_IT_ON = ("_tensor.py", "_device.py", "overrides.py", "_ops.py", "_compile.py")  # files of torch's


@dataclass(frozen=True)
class StandIn:
    """A made-up value was read from the card. `use` is "branch", "shape", or "value" if neither rested on it.

    source: the line of the branch or the shape, or else of the read. A library's is followed by the user's own.
    checks_overflow: it is a GradScaler's look for infinite gradients, which finds none.
    """

    source: str
    use: str
    checks_overflow: bool = False

    def __str__(self) -> str:
        return f"{self.source}: a {self.use} that rests on a stand-in"


class _Place(NamedTuple):
    read: Read
    is_users: bool


def stand_ins_here(use: str | None = None) -> list[StandIn]:
    """For the read that is being made. Unless its `use` is known, it is found in the code that reads, or a caller."""
    places = list(_places())
    found = []
    for depth, place in enumerate(() if use else places):
        uses, is_returned = uses_of(place.read)
        found += [_shown(places[depth:], line, how) for line, how in uses]
        if not is_returned:
            break
    return found or [_shown(places, place.read.line, use or "value") for place in places[:1]]


def _places() -> Iterator[_Place]:
    """The calls that led to the read, innermost first, as far as the one that we made to record the program."""
    is_in_program = False
    for frame, _ in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if file.startswith(_RECORDS) and is_in_program:
            return
        if origin := _origin_in_graph(frame):
            is_in_program = True
            yield _Place(Read(origin.file, origin.line), owner_of(Path(origin.file).stem, origin.file) is Owner.USER)
        elif not _is_in_between(file):
            is_in_program |= not is_torchs(file)
            read = _read_at(frame.f_code, file, frame.f_lasti, frame.f_lineno)
            yield _Place(read, is_users(frame))


def _is_in_between(file: str) -> bool:
    is_ours = is_capturing(file) or file.startswith(_GRAPH) or is_scaffolding(file)
    return is_ours or (is_torchs(file) and file.endswith(_PASSES_IT_ON))


def _origin_in_graph(frame: FrameType) -> Origin | None:
    """The source of the node that is running, if the frame runs one of Dynamo's graphs."""
    if frame.f_code is fx.Interpreter.run_node.__code__:
        return dynamo_origin(frame.f_locals["n"].meta)
    if not frame.f_code.co_filename.startswith(_GRAPH) or "self" not in frame.f_locals:
        return None
    name = linecache.getline(frame.f_code.co_filename, frame.f_lineno).partition("=")[0].strip()
    return next((dynamo_origin(node.meta) for node in frame.f_locals["self"].graph.nodes if node.name == name), None)


@functools.lru_cache(1024)
def _read_at(code: CodeType, file: str, offset: int, line: int) -> Read:
    """`file` is given since equal code may come from two files."""
    instructions = list(dis.get_instructions(code))
    at = max(at for at, each in enumerate(instructions) if each.offset <= offset)
    if instructions[at].opname == "TO_BOOL":  # Dynamo gives a line only to the jump that follows
        at += 1
    where = instructions[at].positions or dis.Positions()
    if "JUMP" in instructions[at].opname:
        return Read(file, where.lineno or line, is_test=True)
    return Read(file, line, (where.end_lineno, where.end_col_offset))


def _shown(places: list[_Place], line: int, use: str) -> StandIn:
    """`line` is in the first place. If that is torch's, the line that called torch is named."""
    first = places[0]
    shown = next((place for place in places if not is_torchs(place.read.file)), first)
    source = str(Origin.at(shown.read.file, line if shown is first else shown.read.line))
    users = next((place for place in places if place.is_users and not is_torchs(place.read.file)), shown)
    if users is not shown:
        source += f" (from {Origin.at(users.read.file, users.read.line)})"
    return StandIn(source, use, is_torchs(first.read.file) and first.read.file.endswith("grad_scaler.py"))
