"""A script that runs one partition on random inputs, with nothing of this package."""

from __future__ import annotations

import re
from dataclasses import replace

import torch

from explorer.execute.nvfuser.rewrites.arrangements import arrangements
from explorer.execute.recipes.algebra import simplified
from explorer.graph.recipe import Recipe
from explorer.graph.spec import TensorSpec
from explorer.primitives.table import PRIMITIVES, run_in_torch
from explorer.torch_internals import aten_source

_HEAD = '''"""One partition, run by {executor} and compared with PyTorch."""

from math import inf, nan

import torch
from torch import device
{imports}

def make(shape, stride, dtype):
    count = 1 + sum((size - 1) * step for size, step in zip(shape, stride))
    values = torch.rand(count, device="{device}")
    values = values > 0.5 if dtype == torch.bool else values + 1
    return values.to(dtype).as_strided(shape, stride)


{reference}


inputs = [
{inputs}]
'''
_NVFUSER = """

{definitions}

def fusion(define):
    with FusionDefinition() as fd:
        define(fd)
    return lambda tensors: fd.execute(tensors, device={index}, _enable_options={flags})


outputs = run([fusion(define) for define in [{names}]], inputs)
"""
_INDUCTOR = """outputs = torch.compile(primitives, fullgraph=True, options={"emulate_precision_casts": True})(*inputs)
"""
_ATEN = "outputs = primitives(*inputs)\n"
_COMPARE = """for got, expected in zip(outputs, primitives(*inputs), strict=True):
    difference = (got.to(torch.complex128) - expected.to(torch.complex128)).abs().max().item()
    print(f"{list(got.shape)} {got.dtype}: differs by at most {difference:.3g}")
"""
_RANDOM = 'print("The partition draws random numbers, so its values may differ.")\n'


def repro_script(recipe: Recipe, executor: str, fast_math: bool = False) -> str:
    """For an executor of the user's own, the script runs the primitives in PyTorch."""
    device = next((spec.device for spec in recipe.specs if spec.device.type == "cuda"), torch.device("cpu"))
    executor = executor if executor in ("nvfuser", "inductor") else "aten"
    recipe = moved(recipe if executor == "aten" else simplified(recipe), device)
    script = _HEAD.format(
        executor=executor,
        imports="from nvfuser_direct import DataType, FusionDefinition\n" if executor == "nvfuser" else "",
        device=device,
        reference=_reference(recipe),
        inputs="".join(f"    make({spec.shape}, {spec.stride}, {spec.dtype}),\n" for spec in recipe.inputs),
    )
    if executor == "nvfuser":
        arrangement = next(arrangements(recipe))
        script += _NVFUSER.format(
            definitions=arrangement.source(),
            names=", ".join(f"define_{number}" for number in range(len(arrangement.fusions))),
            index=device.index,
            flags=["fast_math"] if fast_math else [],
        )
    else:
        script += _INDUCTOR if executor == "inductor" else _ATEN
    return script + _RANDOM * any(PRIMITIVES[step.primitive].is_random for step in recipe.steps) + _COMPARE


def moved(recipe: Recipe, device: torch.device) -> Recipe:
    steps = tuple(replace(step, spec=replace(step.spec, device=device)) for step in recipe.steps)
    return replace(recipe, inputs=tuple(replace(spec, device=device) for spec in recipe.inputs), steps=steps)


def _reference(recipe: Recipe) -> str:
    code = aten_source(
        lambda *tensors: run_in_torch(recipe, *tensors), lambda: list(map(TensorSpec.empty, recipe.inputs))
    )
    code = re.sub(r"def forward\(self(, )?", "def primitives(", code)
    return re.sub(r";  .*", "", code).strip()
