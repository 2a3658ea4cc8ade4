"""Remembers the answers of Inductor's index arithmetic, which every layer asks for again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence, ValuesView
from numbers import Number
from typing import Any

import sympy
import torch
from sympy.core import relational
from sympy.core.parameters import global_parameters
from torch._inductor import dependencies, ir, lowering, ops_handler, utils
from torch._inductor.codegen.simd import SIMDKernel
from torch._inductor.dependencies import MemoryDep
from torch._inductor.sizevars import SizeVarAllocator
from torch._inductor.virtualized import V

from explorer.torch_internals.fake_cuda import in_this_thread

# Methods of `SizeVarAllocator` that take expressions alone. No one version of torch has them all.
_QUESTIONS = (
    "simplify",
    "size_hint",
    "optimization_hint",
    "evaluate_expr",
    "statically_known_true",
    "statically_known_equals",
    "statically_known_multiple_of",
)


@contextlib.contextmanager
def arithmetic_remembered() -> Iterator[None]:
    """Expressions are immutable, so one answer can serve every caller."""
    keys: list[tuple[Any, str, Callable[..., Hashable | None]]] = [
        (relational.Equality, "__new__", _comparison),
        (relational._Inequality, "__new__", _comparison),
        (sympy.Basic, "xreplace", _substitution),
        (utils, "make_symbol", _exactly),
        (ops_handler, "sympy_str", _exactly),
        (ir, "is_contiguous_strides_for_shape", _about_shapes),
        (lowering, "get_promoted_dtype", _promotion),
        (SIMDKernel, "is_compatible", _about_loops),
        (dependencies._RecordLoadStoreInner, "canonicalize", _access),
        *((SizeVarAllocator, name, _about_sizes) for name in _QUESTIONS if hasattr(SizeVarAllocator, name)),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, key in keys:
            stack.enter_context(in_this_thread(owner, name, _remembered(getattr(owner, name), key)))
        for name in ("normalize", "normalize_with_stride_order"):
            stack.enter_context(in_this_thread(MemoryDep, name, _for_any_buffer(getattr(MemoryDep, name))))
        stack.enter_context(in_this_thread(ir, "_fixed_indexer", _indexers_remembered(ir._fixed_indexer)))
        yield


def has_fixed_sizes(sizes: SizeVarAllocator) -> bool:
    """Whether no size depends on data. What is known of one that does grows as the graph is lowered."""
    return not sizes.shape_env.var_to_range


def _remembered(function: Callable[..., Any], key: Callable[..., Hashable | None]) -> Callable[..., Any]:
    """`key` takes the function's arguments, and gives all that its answer depends on, or None if it cannot."""
    answers: dict[Hashable, Any] = {}

    def answer(*args: Any, **kwargs: Any) -> Any:
        try:
            asked = key(*args, **kwargs)
            if (known := answers.get(asked)) is not None:
                return known
        except TypeError:  # an argument has no hash
            asked = None
        result = function(*args, **kwargs)
        if asked is not None:
            answers[asked] = result
        return result

    return answer


def _exactly(*args: Any, **kwargs: Any) -> Hashable:
    """The types come first, since 1, True and sympy's 1 are equal, and types are quicker to tell apart."""
    return *map(type, args), *args, *kwargs.items()


def _comparison(*args: Any, **kwargs: Any) -> Hashable:
    return _exactly(*args, global_parameters.evaluate, **kwargs)


def _substitution(expression: sympy.Basic, rule: Any) -> Hashable | None:
    return _exactly(expression, *rule, *rule.values(), global_parameters.evaluate) if type(rule) is dict else None


def _about_sizes(sizes: SizeVarAllocator, *args: Any, **kwargs: Any) -> Hashable | None:
    return _exactly(*args, **kwargs) if has_fixed_sizes(sizes) else None


def _about_shapes(*shapes: Any) -> Hashable | None:
    return _about_sizes(V.graph.sizevars, *map(tuple, shapes))


def _about_loops(groups: Any, lengths: Any, reduction_numel: Any = sympy.S.One) -> Hashable | None:
    if not isinstance(groups, (Sequence, ValuesView)):  # an iterator would be used up
        return None
    return _about_sizes(V.graph.sizevars, tuple(groups), *map(tuple, lengths), reduction_numel)


def _promotion(*operands: Any, **how: Any) -> Hashable | None:
    """A number counts by its type, and a tensor by its dtype and whether it has dimensions."""
    if any(isinstance(operand, sympy.Basic) for operand in operands):
        return None
    kinds = (type(each) if isinstance(each, Number) else (each.get_dtype(), len(each.get_size())) for each in operands)
    return *kinds, *how.items(), torch.get_default_dtype()


def _access(recorder: Any, index: sympy.Expr) -> Hashable | None:
    ranges = recorder._var_ranges
    return _about_sizes(V.graph.sizevars, index, recorder._should_normalize, *ranges, *ranges.values())


def _for_any_buffer(normalize: Callable[..., MemoryDep]) -> Callable[..., MemoryDep]:
    """The normal form of an access does not depend on the buffer's name."""

    def key(access: MemoryDep, *args: Any, **kwargs: Any) -> Hashable | None:
        return _about_sizes(V.graph.sizevars, access.index, access.var_names, access.size, access.mode, *args, **kwargs)

    form_of = _remembered(normalize, key)

    def normalized(access: MemoryDep, *args: Any, **kwargs: Any) -> MemoryDep:
        form = form_of(access, *args, **kwargs)
        return MemoryDep(access.name, form.index, form.var_names, form.size, form.mode)

    return normalized


def _indexers_remembered(make: Callable[..., Any]) -> Callable[..., Any]:
    """An indexer gives the address of an element, from the sizes, strides and offset that it was made for."""

    def key(index: Any, size: Any, stride: Any, offset: Any) -> Hashable:
        return _exactly(*index, None, *size, None, *stride, offset)

    address = _remembered(lambda index, *layout: make(*layout)(index), key)
    return lambda size, stride=None, offset=sympy.S.Zero: lambda index: address(index, size, stride, offset)
