"""One call of the user's function: its flat tensors, and the key that says when a capture still fits."""

from __future__ import annotations

import contextlib
import inspect
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import nn

from explorer.capture.dynamo.graph import DynamoGraph
from explorer.capture.stand_in import original_of
from explorer.capture.state.snapshot import PythonState
from explorer.capture.state.walk import Seen, is_plain_value, is_traceable, value_key
from explorer.errors import ExplorerError
from explorer.graph.origin import Origin
from explorer.torch_internals import any_autocast, layouts_check, pytree, switches
from explorer.torch_internals.dynamo import uncompiled

Autocast = tuple[tuple[str, torch.dtype], ...]
_AUTOCAST_DEVICES = ("cuda", "cpu")


def roots_of(fn: Callable[..., Any], objects: Iterable[object]) -> dict[str, object]:
    return {"": fn} | {f"argument{at}": item for at, item in enumerate(objects)}


class Call:
    """`fn(*args, **kwargs)`, taken apart.

    `seen` is the code that it is known to run. Passing the `previous` call saves walking unchanged state again, and
    so does passing its `state`.
    """

    __slots__ = (
        *("args", "fn", "key", "kwargs", "leaves", "objects", "seen", "state", "state_key", "structure", "tensors"),
        *("state_specs", "state_specs_hold"),
    )

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        seen: tuple[Seen, ...] = (),
        previous: Call | None = None,
        state: PythonState | None = None,
    ) -> None:
        self.fn, self.args, self.kwargs, self.seen = fn, args, kwargs, seen
        self.leaves: Sequence[Any] = args
        self.structure: Any = None
        self.objects: list[Any] = []
        passed = [arg for arg in args if isinstance(arg, torch.Tensor)]
        constants: Hashable = len(args)
        if kwargs or len(passed) < len(args):
            self.leaves = (*args, *kwargs.values())
            if any(map(_is_object, self.leaves)):  # pytree takes longer than a small call's kernels
                self.leaves, self.structure = pytree.tree_flatten((args, kwargs))
                self.objects = [leaf for leaf in self.leaves if _is_object(leaf)]
                constants = self.structure, _key_types(self.structure)
            passed = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]
            constants = constants, tuple(kwargs), tuple(map(_leaf_key, self.leaves))
        if any(map(vars, passed)) and not isinstance(fn, DynamoGraph):
            attributes = [(at, *entry) for at, tensor in enumerate(passed) for entry in vars(tensor).items()]
            self.objects += [value for _, _, value in attributes if not is_plain_value(value)]
            constants = constants, tuple((at, name, _leaf_key(value)) for at, name, value in attributes)

        self.state: PythonState
        self.state_key: tuple[Hashable, ...]  # large, but a comparison with the same tuple costs nothing
        is_same = previous and previous.seen is seen and list(map(id, self.objects)) == list(map(id, previous.objects))
        if previous and is_same and previous.state.is_current():
            self.state, self.state_key = previous.state, previous.state_key
        else:
            previous = None
            self.state = state or PythonState(self.roots(), seen, to_watch=True)
            self.state_key = tuple(self.state.description)

        tensors = passed + self.state.tensors
        distinct = {id(tensor): tensor for tensor in tensors}
        self.tensors = list(distinct.values())
        repeats = None if len(distinct) == len(tensors) else tuple(map(list(distinct).index, map(id, tensors)))
        self.state_specs: Hashable
        self.state_specs_hold: Callable[[], bool]
        try:
            specs = _specs(passed)
            if previous and previous.state_specs_hold():
                self.state_specs, self.state_specs_hold = previous.state_specs, previous.state_specs_hold
            else:
                self.state_specs, self.state_specs_hold = _specs(self.state.tensors), layouts_check(self.state.tensors)
        except RuntimeError:  # some layouts have no strides
            self.check_tensors()
            raise
        self.key = (self.state_key, self.state_specs, constants, repeats, autocast_state(), switches(), specs)

    def adopt(self, key: Any) -> None:
        """An equal key's state, which the next call then need not compare item by item."""
        self.state_key, self.state_specs = key[:2]

    def roots(self) -> dict[str, object]:
        return roots_of(self.fn, self.objects)

    def forget_arguments(self) -> None:
        """Keep only what the next call needs, so that the arguments can be freed."""
        self.args, self.kwargs, self.leaves, self.tensors = (), {}, (), []

    def rebuild(self, stand_ins: Mapping[int, torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, with each tensor replaced by its stand-in."""
        leaves = [stand_ins.get(id(leaf), leaf) for leaf in self.leaves]
        if self.structure is None:
            count = len(self.args)
            return tuple(leaves[:count]), dict(zip(self.kwargs, leaves[count:], strict=True))
        return pytree.tree_unflatten(leaves, self.structure)  # type: ignore[no-any-return]

    def tensor_names(self) -> list[str]:
        """What the user calls each of `tensors`."""
        if isinstance(self.fn, DynamoGraph):
            names = dict(zip(map(id, self.args), self.fn.input_names, strict=True))
            return [names[id(tensor)] for tensor in self.tensors]
        names = dict(zip(map(id, self.state.tensors), self.state.tensor_names, strict=True))
        signature = _signature(self.fn)
        named = signature.bind(*self.args, **self.kwargs).arguments if signature else {"args": self.args, **self.kwargs}
        # Keywords come last, so that one that lands in a ** parameter keeps its own name.
        for name, value in (*reversed(named.items()), *self.kwargs.items()):
            for path, leaf in pytree.tree_flatten_with_path(value)[0]:
                names[id(leaf)] = name + pytree.keystr(path)
        return [names[id(tensor)] for tensor in self.tensors]

    def arguments(self) -> set[int]:
        """The ids of what was passed. Dynamo passes parameters and buffers too, which do not count."""
        if isinstance(self.fn, DynamoGraph):
            return {id(arg) for arg, name in zip(self.args, self.fn.input_names, strict=True) if "." not in name}
        return set(map(id, self.leaves))

    def overlaps(self) -> Hashable:
        """Which tensors share memory, and where. It matters only to a program that writes to its inputs."""
        if len(set(map(torch.Tensor.untyped_storage, self.tensors))) == len(self.tensors):
            return ()
        sharing: dict[int, list[tuple[int, int]]] = {}
        for index, tensor in enumerate(self.tensors):
            sharing.setdefault(id(tensor.untyped_storage()), []).append((index, int(tensor.storage_offset())))
        return tuple(tuple(group) for group in sharing.values() if len(group) > 1)

    def check_tensors(self) -> None:
        if any(isinstance(item, numpy.ndarray) for item in self.objects):
            raise ExplorerError("An input is a NumPy array. Convert it with torch.from_numpy(array).")
        for name, tensor in zip(self.tensor_names(), self.tensors, strict=True):
            if not is_traceable(tensor):
                raise untraceable(f"In {name_and_place(self.fn)}, `{name}`", tensor)


def _specs(tensors: Iterable[torch.Tensor]) -> Hashable:
    specs = [
        (t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.is_conj(), t.is_neg(), t.layout, type(t))
        for t in tensors
    ]
    return tuple(specs)


def untraceable(what: str, tensor: torch.Tensor) -> ExplorerError:
    if nn.parameter.is_lazy(tensor):
        return ExplorerError(f"{what} is a lazy parameter with no shape yet. Call the module once, then capture it.")
    if tensor.layout != torch.strided:
        kind, way_out = f"a {str(tensor.layout).removeprefix('torch.')} tensor", ".to_dense()"
    elif tensor.is_quantized:
        kind, way_out = "a quantized tensor", ".dequantize()"
    else:
        kind, way_out = f"a {'nested tensor' if tensor.is_nested else type(tensor).__name__}", "a plain torch.Tensor"
    return ExplorerError(f"{what} is {kind}, and only plain dense tensors can be captured. Pass {way_out} instead.")


def whole_state(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> PythonState:
    """For a call that really runs. It may change its arguments' lists and dicts, and gradients too."""
    return PythonState(roots_of(fn, args) | dict(kwargs), everything=True)


def autocast_state() -> tuple[tuple[str, torch.dtype], ...]:
    """The device types that autocast is on for, each with its dtype."""
    if not any_autocast():
        return ()
    return tuple(
        (kind, torch.get_autocast_dtype(kind)) for kind in _AUTOCAST_DEVICES if torch.is_autocast_enabled(kind)
    )


@contextlib.contextmanager
def autocasting(wanted: Autocast) -> Iterator[None]:
    """Autocast for these device types and no others."""
    with contextlib.ExitStack() as stack:
        for kind, _ in autocast_state():
            stack.enter_context(torch.autocast(kind, enabled=False))
        for kind, dtype in wanted:
            stack.enter_context(torch.autocast(kind, dtype))
        yield


def checked_callable(fn: Any, args: tuple[Any, ...], kwargs: Any) -> Callable[..., Any]:
    """The plain callable behind `fn`, once it is clear that it takes these arguments."""
    if isinstance(fn, type) and issubclass(fn, nn.Module):
        raise ExplorerError(f"{fn.__name__} is a class. Pass an instance of it: {fn.__name__}(...).")
    if isinstance(fn, (torch.jit.ScriptModule, torch.jit.ScriptFunction)):
        raise ExplorerError("TorchScript cannot be captured. Pass the Python function or module it was made from.")
    if not callable(fn):
        raise ExplorerError(
            f"The first argument must be a function or an nn.Module, not {type(fn).__name__}. "
            "Pass the function itself, then its inputs: explore(fn, x), not explore(fn(x))."
        )
    fn = original_of(fn)
    if not isinstance(kwargs, Mapping):
        raise ExplorerError(f"kwargs must be a dict of keyword arguments, not {type(kwargs).__name__}.")
    fn = uncompiled(fn)
    problem = _binding_problem(fn, args, kwargs)
    if problem is None:
        return fn  # type: ignore[no-any-return]
    hint = "Pass positional inputs after the function, and keyword inputs by name."
    if len(args) == 1 and isinstance(args[0], (tuple, list)) and not _binding_problem(fn, args[0], kwargs):
        hint = "The inputs seem to be packed in one sequence. Unpack them: explore(fn, *inputs)."
    elif len(args) == 1 and isinstance(args[0], Mapping) and not _binding_problem(fn, (), args[0]):
        hint = "The inputs seem to be packed in one dict. Unpack them: explore(fn, **inputs)."
    raise ExplorerError(f"{callable_name(fn)} cannot be called with these inputs: {problem}. {hint}")


def keyword_names(fn: Callable[..., Any]) -> tuple[set[str], bool]:
    """The keywords that `fn` names, and whether it may take any other."""
    signature = _signature(uncompiled(original_of(fn))) if callable(fn) else None
    if signature is None:
        return set(), True
    is_open = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    return set(signature.parameters), is_open


def callable_name(fn: Callable[..., Any]) -> str:
    return getattr(fn, "__name__", type(fn).__name__)


def start_of(fn: Callable[..., Any]) -> Origin | None:
    code = getattr(inspect.unwrap(getattr(fn, "forward", fn)), "__code__", None)
    return Origin.at(code.co_filename, code.co_firstlineno) if code else None


def name_and_place(fn: Callable[..., Any]) -> str:
    return callable_name(fn) + (f" ({start})" if (start := start_of(fn)) else "")


def _signature(fn: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn, follow_wrapped=False)
    except ValueError:  # built-in functions such as torch.sin
        return None


def _binding_problem(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    try:
        if signature := _signature(fn):
            signature.bind(*args, **kwargs)
    except TypeError as error:
        return str(error)
    return None


def _is_object(leaf: object) -> bool:
    return not (isinstance(leaf, torch.Tensor) or is_plain_value(leaf))


def _key_types(structure: Any) -> Hashable:
    """Dicts with the keys 1, 1.0 and True have equal structures."""
    keys = structure.context if structure.type in (dict, OrderedDict) else ()
    inner = (_key_types(child) for child in structure.children() if not child.is_leaf())
    return *(value_key(key) for key in keys if type(key) is not str and is_plain_value(key)), *inner


def _leaf_key(leaf: object) -> Hashable:
    return value_key(leaf) if is_plain_value(leaf) else isinstance(leaf, torch.Tensor)
