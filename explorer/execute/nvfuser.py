"""The nvFuser executor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from explorer.execute.algebra import simplified
from explorer.execute.fusion_source import fusion_source
from explorer.execute.hoist import hoisted
from explorer.execute.kernel import Kernel
from explorer.execute.layout import Run
from explorer.execute.options import Options
from explorer.primitives.definition import NARROW_INTEGERS
from explorer.primitives.recipe import Recipe


def definition(recipe: Recipe) -> Any:
    """A real `FusionDefinition`. Building one needs no GPU."""
    import nvfuser_direct

    namespace = {"DataType": nvfuser_direct.DataType}
    exec(fusion_source(recipe), namespace)
    fd = nvfuser_direct.FusionDefinition()
    fd.__enter__()
    try:
        namespace["define"](fd)
    finally:
        fd.__exit__(None, None, None)  # given the exception, it would print it
    return fd


def build(recipe: Recipe, inputs: Sequence[torch.Tensor], options: Options, *, hoist: bool = False) -> Kernel:
    import nvfuser_direct

    recipe = simplified(recipe)
    prepare: Run | None = None
    if any(spec.dtype in NARROW_INTEGERS for spec in recipe.inputs):
        recipe, prepare = recipe.given(_widened(inputs)), _widened
    elif hoist:
        recipe, windows = hoisted(recipe)
        prepare = lambda tensors: [window.open(tensors) for window in windows]  # noqa: E731
    cache = nvfuser_direct.FusionExecutorCache(definition(recipe).fusion)
    flags = ["fast_math"] if options.fast_math else []
    execute = functools.partial(cache.execute, device=recipe.output_specs[0].device.index, _enable_options=flags)
    run: Run = (lambda tensors: execute(prepare(tensors))) if prepare else execute
    dtypes = [spec.dtype for spec in recipe.output_specs]
    if NARROW_INTEGERS.intersection(dtypes):
        run = functools.partial(_narrowed, run, dtypes)
    return Kernel(run, "nvFuser's own schedule", lambda tensors: cache.get_cuda_kernel((prepare or list)(tensors)))


def alternatives(recipe: Recipe, inputs: Sequence[torch.Tensor], options: Options) -> Iterator[Callable[[], Kernel]]:
    yield from ()


def _widened(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.int() if tensor.dtype in NARROW_INTEGERS else tensor for tensor in tensors]


def _narrowed(run: Run, dtypes: list[torch.dtype], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.to(dtype) for tensor, dtype in zip(run(tensors), dtypes, strict=True)]
