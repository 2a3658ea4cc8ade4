"""A product whose result is mostly thrown away, such as logits for positions that nobody reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import fx

from explorer.cost.advice.item import Advice
from explorer.cost.advice.priced_plan import ROUNDING, PricedPlan, Saving
from explorer.cost.dataflow import (
    arguments_of,
    is_gradient,
    keeps_values,
    name_of,
    passes_on,
    results_of,
    users_of,
)
from explorer.graph.ops import Graph, kind_name, specs_of
from explorer.graph.origin import Origin
from explorer.graph.spec import TensorSpec

_PICKS = ("slice", "select", "narrow", "diagonal", "diagonal_copy", "trace", "index", "index_select", "gather")
_SPLITS = ("split", "split_with_sizes", "unbind")
_ALONG_ROWS = ("_softmax", "_log_softmax")
_MOST_READ = 0.5
_PART = (
    "The step reads only {share} of this product's {result}. Pick the rows or columns that you need from its operands "
    "first, as in `head(hidden[:, -1])`, and multiply only those."
)
_DIAGONAL = "The step reads only the diagonal of this product's {result}. For `a @ b.T`, that is `(a * b).sum(-1)`."
_NONE = (
    "Nothing in the step reads this product's {result}, and no gradient comes through it. Leave it out, unless it is "
    "kept for later."
)


def unused_results(plan: PricedPlan) -> Iterator[Advice]:
    """Eager's side shows a value's whole life, where a plan's graph may end before its reader."""
    eager = plan if plan.is_eager else plan.other_side
    by_line: dict[Origin | None, list[Saving]] = defaultdict(list)
    texts: dict[Origin | None, str] = {}
    readings = {graph.name: _Reading(graph) for graph in eager.forward_graphs}
    for each, call in eager.forward_calls("matmul"):
        graph, op, reading = eager.graph_of(each), each.ops[-1], readings[each.group.graph]
        reading.passed.clear()
        if (share := reading.share_read(op)) <= _MOST_READ:
            groups = eager.groups_with(graph, [op, *reading.passed] if plan.is_eager else [op])
            # What is left still has to read the other operand.
            least = eager.streaming(sum(spec.nbytes for spec in call.operands[-1:])) if share else 0.0
            line = eager.line(graph, [op])
            for own in groups:
                left = max(own.seconds * share, least if own.group.kind == "matmul" else 0.0)
                by_line[line].append(Saving(own, max(own.seconds - left, 0.0)))
            text = _DIAGONAL if reading.takes_diagonal else _PART if share else _NONE
            texts.setdefault(line, text.format(share=f"1 in {round(1 / (share or 1)):,}", result=call.results[0]))
    for line, savings in by_line.items():
        variant = "logits" if line and "lm_head" in line.text() else ""
        yield eager.advice("unused", savings, texts[line], ROUNDING, at=line, variant=variant)


class _Reading:
    """Follows a value to where a part is picked from it. `passed` gains the ops on the way, which work on all of it."""

    def __init__(self, graph: Graph) -> None:
        self.passed: list[fx.Node] = []
        self.takes_diagonal = False
        self._shares: dict[tuple[fx.Node, bool], float] = {}
        # An uncompiled graph ends in whatever no op reads. Where it holds the backward pass too, that is not returned.
        trains = not graph.is_compiled and any(map(is_gradient, graph.ops))
        self._returned = set() if trains else set(results_of(graph))

    def share_read(self, node: fx.Node, in_rows: bool = False) -> float:
        """Of its elements. With `in_rows`, an op on the way has needed whole rows."""
        if node in self._returned:
            return 1.0
        if (node, in_rows) not in self._shares:
            self._shares[node, in_rows] = min(sum(self._share_for(user, node, in_rows) for user in users_of(node)), 1.0)
        return self._shares[node, in_rows]

    def _share_for(self, user: fx.Node, node: fx.Node, in_rows: bool) -> float:
        name, given, made = name_of(user), specs_of(node), specs_of(user)
        if name in _SPLITS and given and given[0].numel:
            pieces = ((piece, specs_of(piece)[0]) for piece in user.users)
            is_whole = not in_rows or all(_keeps_rows(user, given[0], spec) for spec in made)
            read = sum(self.share_read(piece, in_rows) * spec.numel for piece, spec in pieces)
            return read / given[0].numel if is_whole else 1.0
        if len(given) != 1 or len(made) != 1 or not given[0].numel or len(self.passed) > 32:
            return 1.0
        if name in _PICKS and user.args[0] is node and made[0].numel < given[0].numel:
            if in_rows and not _keeps_rows(user, given[0], made[0]):
                return 1.0
            self.takes_diagonal = name.startswith(("diagonal", "trace"))
            return given[0].shape[0] / given[0].numel if name == "trace" else made[0].numel / given[0].numel
        others = (spec for each in user.all_input_nodes if each is not node for spec in specs_of(each))
        is_pointwise = torch.Tag.pointwise in getattr(user.target, "tags", ())
        is_its_own = is_pointwise and all(8 * spec.nbytes < given[0].nbytes for spec in others)  # as a bias or a cap is
        if name in _ALONG_ROWS and user.args[1] in (-1, len(given[0].shape) - 1):
            in_rows = True
        elif not (keeps_values(user) or is_its_own) or (in_rows and not _keeps_rows(user, given[0], made[0])):
            return 1.0
        if made[0].numel != given[0].numel or kind_name(user).endswith("_"):
            return 1.0
        self.passed.append(user)
        return self.share_read(user, in_rows)


def _keeps_rows(op: fx.Node, given: TensorSpec, made: TensorSpec) -> bool:
    """Whether each row of the result is a row of the operand. A square matrix's columns and diagonal are as long."""
    if made.shape[-1:] != given.shape[-1:] or name_of(op) in ("gather", "diagonal_copy"):
        return False
    if name_of(op) == "index":
        return len(made.shape) > 1 and len(arguments_of(op)[1]) < len(given.shape)
    return not passes_on(op) or made.stride[-1:] == given.stride[-1:]
