"""Where Dynamo ended one graph and went on in Python."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Any

from explorer.graph.origin import Origin, is_torchs
from explorer.torch_internals.dynamo import Stack

LOOP_BODY = "_loop_body"  # the name of a function that stands for some lines of a script's loop
_BRANCHES, _READS = "It branches on tensor data", "It reads tensor data into Python"
_SHAPES, _BACKWARD = (
    "It makes a tensor whose shape depends on data",
    "It calls backward(), which runs the backward graphs",
)
_OPTIMIZER = "Torch keeps an optimizer's work out of the graphs around it."
_ZERO_GRAD = "Torch runs an optimizer's zero_grad() outside any graph."
_SCALER = "Torch runs a GradScaler outside any graph."
# What a break means for the program, by a pattern in Dynamo's message. Dynamo's own words follow.
_MEANINGS = {
    r"Data-dependent branching|generic_jump|Data-dependent assertion": _BRANCHES,
    r"Tensor\.(item|tolist)|Data dependent operator|data-dependent expression": _READS,
    r"builtin operator `(bool|int|float)` with argument types \['Tensor'\]": _READS,
    r"Dynamic shape operator|Dynamic slicing": _SHAPES,
    r"Tensor\.backward|autograd\.backward": _BACKWARD,
    r"builtin operator `print`": "It prints",
    r"(?i)numpy": "It uses NumPy",
}
_ABANDONED = "Dynamo cannot resume there (as in a loop or a try block), so the rest of"
_STILL_TRACED = "Only the functions that it calls are compiled, and not torch's own modules, such as a Sequential."


@dataclass(frozen=True)
class Break:
    """`after` names the forward graph that ran last before it, if any did.

    A break in a called function also ends a graph at that call and at its return. `ends` names them all.
    With `is_on_host`, its line brought nothing back from the step's GPU.
    """

    source: str
    reason: str
    after: str | None
    origin: Origin = field(repr=False, compare=False)
    ends: tuple[str, ...] = field(default=(), repr=False)
    is_on_host: bool = field(default=False, repr=False)

    @classmethod
    def of(cls, message: str, stack: Stack, abandoned: str | None = None) -> Break:
        """At the innermost line outside torch. `abandoned` names a function that Dynamo gave up on."""
        frame = next((frame for frame in reversed(stack) if not is_torchs(frame.filename)), stack[-1])
        origin = Origin.at(frame.filename, frame.lineno or 0)
        reason = _reason(message, stack)
        if abandoned and not is_torchs(stack[-1].filename):
            function = "the loop's body" if abandoned == LOOP_BODY else f"`{abandoned}`"
            reason = f"{reason.rstrip('.')}. {_ABANDONED} {function} runs eagerly. {_STILL_TRACED}"
        return cls(str(origin), reason, None, origin)

    @property
    def calls_backward(self) -> bool:
        return self.reason.startswith(_BACKWARD)

    @property
    def reads_data(self) -> bool:
        """Whether the host must wait here for the GPU."""
        return self.reason.startswith((_BRANCHES, _READS, _SHAPES)) and not self.is_on_host

    @property
    def is_routine(self) -> bool:
        """It comes with training, and the step cannot do without it."""
        return self.reason.startswith((_BACKWARD, _OPTIMIZER, _ZERO_GRAD, _SCALER))

    @property
    def abandons_function(self) -> bool:
        return _ABANDONED in self.reason

    def __str__(self) -> str:
        return f"{self.source}: {self.reason}"


class Breaks:
    """Places the breaks of one run among its graphs. A line counts once, however often it is reached."""

    def __init__(self) -> None:
        self._by_line: dict[Origin, Break] = {}
        self._latest: Break | None = None
        self._graph: str | None = None  # the one that ran last
        self._has_returned = False  # that graph ended with its function

    def add(self, found: Break) -> None:
        known = self._by_line.setdefault(found.origin, replace(found, after=self._graph))
        says_more = found.abandons_function or (found.calls_backward and known.is_routine)  # scale(loss).backward()
        if says_more and not known.abandons_function:
            self._by_line[found.origin] = replace(known, reason=found.reason)
        self._latest = found

    def after_graph(self, name: str, ending: Break | None) -> None:
        if self._has_returned and self._latest and self._graph:
            self._ends(self._latest, self._graph)
        if ending and ending.origin in self._by_line:
            self._ends(ending, name, after=name)
            self._latest = ending
        self._graph, self._has_returned = name, ending is None

    def in_order(self) -> list[Break]:
        return list(self._by_line.values())

    def _ends(self, found: Break, graph: str, **changes: Any) -> None:
        known = self._by_line[found.origin]
        if graph not in known.ends:
            self._by_line[found.origin] = replace(known, ends=(*known.ends, graph), **changes)


def _reason(message: str, stack: Stack) -> str:
    if re.search(r"optim[/\\]\w+\.py$", stack[-1].filename) and is_torchs(stack[-1].filename):
        return _OPTIMIZER
    if re.search(r"\.step` in file `.*lr_scheduler\.py|update_in_eager", message):  # a scheduler's wrapper, or ours
        return _OPTIMIZER
    if "Optimizer.zero_grad" in message:
        return _ZERO_GRAD
    if "`GradScaler." in message:
        return _SCALER
    found = re.search(r"^(.*)\n\s*Explanation: (.*)", message, re.MULTILINE)
    if not found and not message.strip():
        return "Dynamo gives no reason."
    title, explanation = found.groups() if found else (message.strip().splitlines()[0], "")
    for pattern, meaning in _MEANINGS.items():
        if re.search(pattern, f"{title} {explanation}"):
            return f'{meaning} (Dynamo: "{title.strip()}").'
    return f"{title.strip().rstrip('.')}. {explanation:.300}".strip()
