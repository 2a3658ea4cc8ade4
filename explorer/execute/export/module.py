"""Writes the module. Its definitions have their sizes as formulas, and are built for each batch size that it meets."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from explorer.execute.export.checked import ASSERTIONS, Checked
from explorer.execute.export.formulas import in_terms_of_batch, line_through
from explorer.execute.export.gate import gate_source
from explorer.execute.nvfuser.repro import moved
from explorer.execute.nvfuser.rewrites.arrangements import arrangements
from explorer.execute.recipes.algebra import simplified
from explorer.graph.recipe import Recipe

_MODULE = '''"""A partition from Fusion Explorer, as nvFuser kernels. Call `run` with the tensors that `INPUTS` names.

{sizes}
"""

import functools
import math
import sys
import types

import torch
from nvfuser_direct import DataType, FusionDefinition

OPS = {ops}
INPUTS = {inputs}
OUTPUTS = {outputs}
NEEDS = {needs!r}


def run(*inputs):
    """Gives a tensor, or a tuple if there are several. The first call at each batch size compiles."""
    if len(inputs) != len(INPUTS) or not all(map(torch.is_tensor, inputs)):
        raise TypeError(f"{{NEEDS}} It was given {{[type(each).__name__ for each in inputs]}}.")
    batch = {batch}
    specs = _source_for(batch)[0] if {allows} else None
    given = [(tuple(tensor.shape), tensor.dtype) for tensor in inputs]
    if specs is None or given != [(shape, dtype) for shape, _, dtype in specs]:
        listed = ", ".join(f"{{dtype}} {{list(shape)}}" for shape, dtype in given)
        raise ValueError(f"{{NEEDS}} It was given {{listed}}.")
    outputs = _launched(batch, inputs)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        outputs = _NoBackward.apply(list(outputs), *inputs)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


class _NoBackward(torch.autograd.Function):
    """Gives the outputs a history. Without one they would pass for constants, and training would silently stop."""

    @staticmethod
    def forward(ctx, outputs, *inputs):
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx, *gradients):
        raise RuntimeError(
            f"A gradient reached {{__name__}}.run, whose exported kernels have no backward. Call it under "
            "torch.no_grad() to keep its result fixed, or inside a torch.autograd.Function of your own to train."
        )


def _launched(batch, inputs):
    specs, launch, _ = _source_for(batch)
    devices = {{tensor.device for tensor in inputs if tensor.ndim or tensor.is_cuda}}
    if len(devices) > 1 or any(device.type != "cuda" for device in devices):
        raise ValueError(f"The inputs must be on one CUDA device, and are on {{sorted(map(str, devices))}}.")
    with torch.no_grad(), torch.cuda.device(next(iter(devices), None)):
        tensors = [_laid_out(name, tensor.cuda(), spec[1]) for name, tensor, spec in zip(INPUTS, inputs, specs)]
        return launch(_fusions(batch, torch.cuda.current_device()), tensors)


{sources}

@functools.cache
def _source_for(batch):
    return {choice}


@functools.cache
def _fusions(batch, device):
    return [_fusion(define, device) for define in _source_for(batch)[2]]


def _fusion(define, device):
    with FusionDefinition() as fd:
        define(fd)
    gate = _safety().Gate(define.reads)

    def execute(tensors):
        tensors = {operands}
        with gate.guarding(tensors):
            return fd.execute(tensors, device=device, _disable_options=_safety().OWN_THREADS)

    return execute


def _laid_out(name, tensor, stride):
    """The kernels expect these strides, so any other tensor is copied."""
    if all(size == 1 or has == wanted for size, has, wanted in zip(tensor.shape, tensor.stride(), stride)):
        return tensor
    span = 1
    for step, size in sorted(pair for pair in zip(stride, tensor.shape) if pair[1] > 1):
        if step < span:
            raise ValueError(f"{{name}} must repeat its elements, with the strides {{stride}}.")
        span += step * (size - 1)
    return tensor.new_empty_strided(tensor.shape, stride).copy_(tensor)


def _aligned(tensor):
    """nvFuser's transposes load whole vectors, whatever the address."""
    if tensor.data_ptr() % 16 == 0:
        return tensor
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


{gate}'''
ONLY_ONE = "It was captured at a batch of 1, where it has other steps than at larger sizes. Capture it at one of those."
_IN_PLACE = "torch.empty_strided("


@dataclass(frozen=True)
class Names:
    ops: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def fixed_module(names: Names, own: Checked, reason: str) -> str:
    """`reason` is a sentence that says why it takes no other sizes."""
    recipe = own.recipe
    shapes = [str(list(spec.shape)) for spec in recipe.inputs]
    return _module(
        names,
        {"_as_captured()": _default(own)},
        sizes=textwrap.fill(f"It takes only the shapes that it was captured with. {reason}", 116),
        needs=f"{_needs(names, recipe, shapes)}. {reason}",
        batch="None",
        allows="batch is None",
        choice="_as_captured()",
    )


def module_source(names: Names, traced: Mapping[int, Checked], captured: int, condition: str) -> str:
    """`traced` has the partition at several batch sizes, of which `captured` is the user's.

    `condition` is Python that must hold of a `batch` of 2 or more, or is empty.
    """
    recipes = {batch: each.recipe for batch, each in traced.items()}
    recipe, several = recipes[captured], {batch: each for batch, each in recipes.items() if batch > 1}
    sources = {batch: _sources(traced[batch]) for batch in several}
    labels = [label for label in sources[max(sources)] if all(label in each for each in sources.values())]
    fitted = ((label, in_terms_of_batch({batch: each[label] for batch, each in sources.items()})) for label in labels)
    label, general = next((pair for pair in fitted if pair[1]), ("", None))
    if not general:
        return fixed_module(
            names, traced[captured], "Its steps or constants change with the batch size, by no simple formula."
        )
    lines = (
        (at, dim, line_through({batch: each.inputs[at].shape[dim] for batch, each in several.items()}))
        for at, spec in enumerate(recipes[max(recipes)].inputs)
        for dim in range(len(spec.shape))
    )
    if not (found := next(((at, dim, *line) for at, dim, line in lines if line), None)):
        return fixed_module(names, traced[captured], "None of its inputs has the batch as a dimension.")
    at, dim, slope, offset = found
    if captured == 1 and not _continues(recipes):
        return fixed_module(names, traced[captured], ONLY_ONE)

    # nvFuser treats a dimension of 1 apart, and a large partition may have a faster form for its own size.
    own = {1: _default(traced[1])} if 1 in recipes and _continues(recipes) else {}
    if captured > 1 and next(iter(sources[captured])) != label:
        own[captured] = _default(traced[captured])
    smallest = 1 if 1 in own else 2
    size = f"inputs[{at}].shape[{dim}]"
    size = (f"({size} - {offset})" if offset else size) + f" // {slope}" * (slope != 1)
    shapes = [
        in_terms_of_batch({batch: str(list(each.inputs[number].shape)) for batch, each in several.items()}) or ""
        for number in range(len(recipe.inputs))
    ]
    listed = ", ".join(map(str, sorted(recipes)))
    allows, limit = f"batch >= {smallest}", ""
    if condition:  # a batch of 1 has a trace of its own
        allows = "batch == 1 or " * (smallest == 1) + f"batch >= 2 and {condition}"
        limit = f" The program depends on the batch size, so a batch above 1 must have {condition}."
    return _module(
        names,
        {"_for_any_batch(batch)": general} | {f"_for_batch_{batch}()": source for batch, source in own.items()},
        sizes=f"It takes a batch of {smallest} or more. Its formulas come from tracing the program at {listed}."
        + limit.replace(" ", "\n", 1),
        needs=f"{_needs(names, recipe, shapes)}, for a batch of {smallest} or more.{limit}",
        batch=f"{size} if inputs[{at}].ndim > {dim} else 0",
        allows=allows,
        choice="".join(f"_for_batch_{n}() if batch == {n} else " for n in own) + "_for_any_batch(batch)",
    )


def _continues(recipes: Mapping[int, Recipe]) -> bool:
    """Whether the operands at a batch of 1 have the shapes that the other sizes lead one to expect."""
    shapes = {batch: str([spec.shape for spec in each.boundary_specs]) for batch, each in recipes.items()}
    return in_terms_of_batch(shapes) is not None


def _sources(checked: Checked) -> dict[str, str]:
    """By label, the default first: each arrangement that nvFuser schedules by itself."""
    recipe = simplified(moved(checked.recipe, torch.device("cuda")))
    specs = "".join(f"    ({spec.shape}, {spec.stride}, {spec.dtype}),\n" for spec in recipe.inputs)
    sources: dict[str, str] = {}
    for arrangement in arrangements(recipe):
        if not any(fusion.loops for fusion in arrangement.fusions):
            defines = ", ".join(f"define_{number}" for number in range(len(arrangement.fusions)))
            body = arrangement.source().replace("\n\n\n", "\n\n")
            body += "".join(f"\ndefine_{n}.reads = {len(fusion.reads)}" for n, fusion in enumerate(arrangement.fusions))
            body += f"\n{checked.source()}\nreturn specs, checked" if checked.lines else "\nreturn specs, run"
            sources.setdefault(arrangement.label, f"specs = [\n{specs}]\n\n{body}, [{defines}]\n")
    return sources


def _default(checked: Checked) -> str:
    return next(iter(_sources(checked).values()))


def _needs(names: Names, recipe: Recipe, shapes: list[str]) -> str:
    each = (
        f"{name}: {spec.dtype} {shape}" for name, spec, shape in zip(names.inputs, recipe.inputs, shapes, strict=True)
    )
    return f"This partition takes {', '.join(each) or 'no inputs'}"


def _module(names: Names, sources: Mapping[str, str], **parts: str) -> str:
    functions = [f"def {signature}:\n{textwrap.indent(body, '    ')}" for signature, body in sources.items()]
    if any("def checked(" in body for body in sources.values()):
        functions.append(ASSERTIONS)
    # A copy of a destination would take the results with it.
    operands = "tensors" if any(_IN_PLACE in body for body in sources.values()) else "list(map(_aligned, tensors))"
    return _MODULE.format(**vars(names), sources="\n\n".join(functions), operands=operands, gate=gate_source(), **parts)
