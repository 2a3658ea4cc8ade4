"""The places where a script read a value that nobody computed, and whether a branch or a shape rested on it."""

from __future__ import annotations

import dis
import itertools
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from explorer.capture.dry.uses import Read, uses_of
from explorer.graph.origin import Origin, is_torchs
from explorer.torch_internals.dynamo import is_scaffolding

_OURS = tuple(str(Path(__file__).parents[2] / folder) for folder in ("capture", "torch_internals", "step", "script"))
_PASSES_IT_ON = ("_tensor.py", "_device.py", "overrides.py", "_ops.py", "_compile.py")  # files of torch's


@dataclass(frozen=True)
class StandIn:
    """A made-up value was read from the card. `use` is "branch", "shape", or "value" if neither rested on it.

    source: the line of the branch or the shape, or else of the read.
    """

    source: str
    use: str

    def __str__(self) -> str:
        return f"{self.source}: a {self.use} that rests on a stand-in"


def stand_ins_here(use: str | None = None) -> list[StandIn]:
    """For the read that is being made. Unless its `use` is known, it is found in the code that reads, and its callers."""
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    frames = [frame for frame in stack if not _is_in_between(frame.f_code.co_filename)]
    if use:
        return [_shown(frames, frames[0].f_lineno, use)]
    found = []
    for depth, frame in enumerate(frames):
        uses, is_returned = uses_of(_read_in(frame))
        found += [_shown(frames[depth:], line, how) for line, how in uses]
        if not is_returned:
            break
    return found or [_shown(frames, frames[0].f_lineno, "value")]


def _is_in_between(file: str) -> bool:
    is_ours = file.startswith((*_OURS, "<eval_with")) or is_scaffolding(file)
    return is_ours or (is_torchs(file) and file.endswith(_PASSES_IT_ON))


def _read_in(frame: FrameType) -> Read:
    code = frame.f_code
    _, end_line, _, end_column = next(itertools.islice(code.co_positions(), frame.f_lasti // 2, None))
    instruction = dis.opname[code.co_code[frame.f_lasti]]
    is_test = "JUMP" in instruction or instruction == "TO_BOOL"
    return Read(code.co_filename, frame.f_lineno, (end_line, end_column), is_test)


def _shown(frames: list[FrameType], line: int, use: str) -> StandIn:
    """`line` is in the first frame. If that is torch's, the line that called torch is named."""
    shown = next((frame for frame in frames if not is_torchs(frame.f_code.co_filename)), frames[0])
    return StandIn(str(Origin.at(shown.f_code.co_filename, line if shown is frames[0] else shown.f_lineno)), use)
