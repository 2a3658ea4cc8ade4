"""Raw samples as the values that the cost model reads."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn

from explorer.calibrate.samples import Sample
from explorer.cost.fused_work import Body, Part
from explorer.cost.op_call import OpCall, meta_tensor
from explorer.cost.traffic import eager_bytes
from explorer.fusers.uncompiled import uncompiled
from explorer.graph.ops import Graph
from explorer.graph.recipe import LOOKUPS, RecipeStep
from explorer.graph.spec import TensorSpec
from explorer.primitives.support import verdicts_of
from explorer.torch_internals import pytree


def op_calls(samples: Sequence[Sample]) -> list[OpCall]:
    """Their bytes are counted as a program's are."""
    graph = _graph_of(samples)
    kinds = [(op.target, len(op.all_input_nodes)) for op in graph.ops]
    examples = dict(zip(kinds, samples, strict=True))  # a verdict is slow, and only says which operands are read
    known = dict(zip(examples, verdicts_of(_graph_of(list(examples.values()))).values(), strict=True))
    verdicts = {op: known[kind] for op, kind in zip(graph.ops, kinds, strict=True)}
    nbytes = eager_bytes(uncompiled(graph, verdicts))
    return [OpCall.of(op, nbytes.get(op, 0)) for op in graph.ops]


def body_of(recipe: dict[str, Any]) -> Body:
    steps = [RecipeStep(primitive, tuple(args), spec) for primitive, args, spec in recipe["steps"]]
    specs = [*recipe["inputs"], *(step.spec for step in steps)]
    given = len(recipe["inputs"])
    parts = [
        Part(step, specs[step.refs[0]] if step.refs else None, tuple(ref - given for ref in step.refs if ref >= given))
        for step in steps
    ]
    outputs = [specs[ref] for ref in recipe["outputs"]]
    read = [
        _bytes_read(spec, [step for step in steps if ref in step.refs], ref) for ref, spec in enumerate(specs[:given])
    ]
    return Body(recipe["inputs"], parts, outputs, sum(read) + sum(spec.nbytes for spec in outputs))


def _bytes_read(spec: TensorSpec, readers: Sequence[RecipeStep], ref: int) -> int:
    is_partial = all(step.primitive in ("slice", *LOOKUPS) and step.refs[0] == ref for step in readers)
    return min(spec.nbytes, sum(step.spec.nbytes for step in readers)) if is_partial else spec.nbytes


def _graph_of(samples: Sequence[Sample]) -> Graph:
    graph = fx.Graph()

    def given(spec: TensorSpec) -> fx.Node:
        node = graph.placeholder(f"x{len(graph.nodes)}")
        node.meta["val"] = meta_tensor(spec)
        return node

    for sample in samples:
        args, kwargs = pytree.tree_map_only(TensorSpec, given, (tuple(sample["args"]), sample["kwargs"]))
        op = graph.call_function(functools.reduce(getattr, sample["op"].split("."), torch.ops), args, kwargs)  # type: ignore[arg-type]
        is_written = sample["op"].split(".")[1].endswith("_")  # a foreach op in place returns nothing
        op.meta["val"] = pytree.tree_map_only(
            TensorSpec, meta_tensor, sample["args"][0] if is_written else sample["results"]
        )
    graph.output(())
    return Graph("forward", fx.GraphModule(nn.Module(), graph), {}, frozenset(), {})
