"""Dynamo, the front end of torch.compile."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import re
import threading
import traceback
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch._dynamo
from torch import fx
from torch._C._dynamo import eval_frame
from torch._dynamo import convert_frame, pgo, symbolic_convert, trace_rules
from torch._dynamo.backends.registry import register_backend
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.exc import TorchDynamoException, TorchRuntimeError, unimplemented
from torch._dynamo.resume_execution import TORCH_DYNAMO_RESUME_IN_PREFIX
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._dynamo.utils import get_fake_value
from torch._dynamo.variables import builder
from torch._dynamo.variables.optimizer import OptimizerVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable
from torch.nn.parallel import DistributedDataParallel

from explorer.torch_internals.fake_cuda import in_this_thread
from explorer.torch_internals.guards import missing_guards_added
from explorer.torch_internals.threads import random_state_never_set

__all__ = ["compile_lock", "register_backend"]

Stack = Sequence[traceback.FrameSummary]  # outermost first

_SETTINGS = {
    "recompile_limit": 256,  # a break in a layer compiles that layer's code once for each kind of input
    "accumulated_recompile_limit": 1024,
    "skip_nnmodule_hook_guards": False,
    "trace_numpy": False,  # traced, NumPy's random numbers would come from torch's generator
}
_compiled_by_us: list[weakref.ref[types.CodeType]] = []
_recording = threading.local()


def uncompiled(fn: Any) -> Any:
    """The function or module behind a `torch.compile` wrapper."""
    if isinstance(fn, torch._dynamo.OptimizedModule):
        return fn._orig_mod
    return torch._dynamo.eval_frame.innermost_fn(fn)


@contextlib.contextmanager
def pretend_compiling() -> Iterator[None]:
    """Libraries skip their checks on tensor data when they believe that torch.compile is tracing."""
    with in_this_thread(torch.compiler, "is_compiling", lambda: True):
        yield


def never_compile(function: Callable[..., Any]) -> None:
    """Like `torch.compiler.disable`, for a function that Dynamo meets as a frame. It costs nothing on a call."""
    eval_frame.set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def with_own_cache(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo caches by code object. A new one starts cold, and the user's own compiled functions stay compiled."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    return types.FunctionType(entry.__code__.replace(), entry.__globals__, closure=entry.__closure__)


def under_dynamo(
    fn: Callable[..., Any], backend: Callable[..., Any], on_break: Callable[[str, Stack, str | None], None]
) -> Callable[..., Any]:
    """`torch.compile(fn)` that reports every break, and leaves what Dynamo cannot trace to eager.

    `on_break` gets Dynamo's message, the stack, and the name of a function that Dynamo gave up on because of it.
    """
    _forget_earlier_runs()
    context: Any = torch._dynamo.optimize(backend)
    convert = context.callback
    sizes_seen: Any = defaultdict(pgo.CodeState)  # shared, they would make the user's torch.compile dynamic

    found: list[tuple[str, Stack]] = []  # in the frame being compiled

    def report(message: str, stack: Stack) -> None:
        found.append((message, stack))
        on_break(message, stack, None)

    def log_break(_translator: Any, _options: Any, reason: str = "", **details: Any) -> None:
        report(reason, details.get("user_stack") or _stack_of(details.get("exc")))

    def compile_or_report(compile_frame: Any, code: types.CodeType, *args: Any, **kwargs: Any) -> Any:
        _compiled_by_us.append(weakref.ref(code))
        try:
            return compile_frame(code, *args, **kwargs)
        except TorchDynamoException as error:
            start = traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)
            if not found:
                report(str(error), getattr(error, "real_stack", None) or [start])
            raise

    def callback(frame: Any, *args: Any) -> Any:
        found.clear()
        result = ConvertFrameReturn()  # the frame runs as it is, so an error of the program's own is eager's
        with (
            _compiling_alone(),
            torch._dynamo.config.patch(_SETTINGS),
            mock.patch.object(pgo, "_CODE_STATE", sizes_seen),
            mock.patch.object(convert_frame, "_compile", functools.partial(compile_or_report, convert_frame._compile)),
            mock.patch.object(symbolic_convert.InstructionTranslatorBase, "log_graph_break", log_break),
            mock.patch.object(builder, "get_fake_value", _fake_value_or_break),
            missing_guards_added(),
            mock.patch.object(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True),
            mock.patch.object(logging.getLogger("torch._dynamo.variables"), "level", logging.ERROR),
            contextlib.suppress(TorchDynamoException),
        ):
            result = convert(frame, *args)
        gave_up = found and (result.guarded_code is None or "skipping the rest" in found[-1][0])
        if gave_up and not is_scaffolding(frame.f_code.co_filename):
            on_break(*found[-1], re.sub(r"torch_dynamo_resume_in_|_at_\d+", "", frame.f_code.co_name))
        return result

    callback._torchdynamo_orig_backend = convert  # type: ignore[attr-defined]
    context.callback = callback
    return context(with_own_cache(fn))  # type: ignore[no-any-return]


@contextlib.contextmanager
def in_place_of_inductor(
    backend: Callable[[fx.GraphModule, dict[str, Any]], Any], on_break: Callable[[str, Stack, str | None], None]
) -> Iterator[None]:
    """Whatever `torch.compile` would hand to Inductor goes to `backend`, with Inductor's settings for it.

    Afterwards Dynamo has forgotten those functions, so that their next calls are really compiled.
    """
    translator = symbolic_convert.InstructionTranslatorBase
    compiled: list[types.CodeType] = []

    def compile_graph(wrapper: Any, module: fx.GraphModule, *_inputs: Any, **_settings: Any) -> Any:
        compiled.append(symbolic_convert.InstructionTranslator.current_tx().f_code)
        return backend(module, dict(wrapper.config))

    def log_break(own: Any, _options: Any, reason: str = "", **details: Any) -> None:
        abandoned = own.output.root_tx.f_code.co_name if re.search("(?i)skipping (the rest|frame)", reason) else None
        on_break(reason, details.get("user_stack") or _stack_of(details.get("exc")), abandoned)

    try:
        with (
            mock.patch.object(torch._TorchCompileInductorWrapper, "__call__", compile_graph),
            mock.patch.object(translator, "log_graph_break", log_break),
            mock.patch.object(DistributedDataParallel, "_get_active_ddp_module", lambda: None),  # Dynamo would split
            # It only decides a hint in the log, and imports what a CPU-only torch lacks.
            mock.patch("torch._dynamo.variables.optimizer._is_static_for_cudagraphs", lambda _: True),
            mock.patch("torch._inductor.async_compile.maybe_warm_pool", lambda: None),
        ):
            yield
    finally:
        for code in compiled:
            eval_frame.reset_code(code)


@contextlib.contextmanager
def optimizers_kept() -> Iterator[None]:
    """Dynamo makes a CUDA optimizer capturable and moves its step counts to the card, which slows it in eager."""
    ordinary: dict[int, tuple[torch.optim.Optimizer, dict[str, Any]]] = {}
    outer, _recording.optimizers = getattr(_recording, "optimizers", None), ordinary
    try:
        yield
    finally:
        _recording.optimizers = outer
        for optimizer, group in ordinary.values():
            group.update({"capturable": False} if "capturable" in group else {})
            for state in filter(None, map(optimizer.state.get, group["params"])):
                state.update({"step": state["step"].cpu()} if torch.is_tensor(state.get("step")) else {})


def traced_optimizers() -> list[torch.optim.Optimizer]:
    """Those that Dynamo has made capturable in this thread's `optimizers_kept`."""
    return [optimizer for optimizer, _ in (getattr(_recording, "optimizers", None) or {}).values()]


@contextlib.contextmanager
def _compiling_alone() -> Iterator[None]:
    """Dynamo's own lock comes too late for our patches. It notes the optimizers for `optimizers_kept`."""
    with compile_lock:
        initialize, ordinary = OptimizerVariable.__init__, getattr(_recording, "optimizers", None)

        def noting(variable: OptimizerVariable, value: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
            for group in value.param_groups:
                if ordinary is not None and not (group.get("capturable") or group.get("fused")):
                    ordinary[id(group)] = value, group
            initialize(variable, value, *args, **kwargs)

        list_torchs_functions()
        with mock.patch.object(OptimizerVariable, "__init__", noting), random_state_never_set():
            yield


def list_torchs_functions() -> None:
    """Torch makes its lists of them once. Call this before any is replaced, or a list would have the stand-in."""
    torch.overrides.get_testing_overrides()
    torch.overrides.get_overridable_functions()
    torch.overrides._get_tensor_methods()
    trace_rules.get_tensor_method()
    trace_rules.get_torch_obj_rule_map()
    TorchInGraphFunctionVariable._get_handlers()


def is_resumed(code: types.CodeType) -> bool:
    """Whether it is the rest of a function after a graph break. Its caller is that function, still at the break."""
    return code.co_name.startswith(TORCH_DYNAMO_RESUME_IN_PREFIX)


@functools.lru_cache(maxsize=1024)
def is_scaffolding(file: str) -> bool:
    return file == contextlib.__file__ or file.startswith((os.path.dirname(__file__), torch._dynamo.__path__[0]))


def _fake_value_or_break(*args: Any, **kwargs: Any) -> Any:
    """An op that cannot run on fake tensors, such as a custom one with no fake kernel, costs a break and no more."""
    try:
        return get_fake_value(*args, **kwargs)
    except TorchRuntimeError as error:
        cause = re.search(r"got (\w+\(.*)", str(error))
        why = cause[1] if cause else str(error)
        unimplemented(gb_type="The op cannot be traced without its data", context="", explanation=why, hints=[])


def _stack_of(error: BaseException | None) -> Stack:
    return getattr(error, "real_stack", None) or torch._guards.TracingContext.extract_stack()


def _forget_earlier_runs() -> None:
    """Our old graphs would count against torch.compile's limit, and code marked as skipped would hide its breaks."""
    seen = (code for ref in convert_frame.input_codes.seen if (code := ref()))
    skipped = [code for code in seen if not eval_frame._debug_get_cache_entry_list(code)]
    for code in (*skipped, *filter(None, (ref() for ref in _compiled_by_us))):
        eval_frame.reset_code(code)
    _compiled_by_us.clear()


def run_for_capture(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    """Run one of Dynamo's graphs node by node. A `with` block is two nodes there, and no error leaves one open."""
    interpreter = _WithoutInferenceMode(module)
    try:
        return interpreter.run(*inputs)
    except BaseException:
        for value in reversed(interpreter.env.values()):  # each is dropped once its block has ended
            if isinstance(value, (torch.set_grad_enabled, torch.autocast)):
                value.__exit__(None, None, None)
        raise


class _WithoutInferenceMode(fx.Interpreter):
    """It only turns gradients off. A trace fails in that mode, whose end would then bring back the trace's keys."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.autograd.grad_mode._enter_inference_mode:
            return torch.set_grad_enabled(not args[0])
        return super().call_function(target, args, kwargs)


def break_that_ends(module: fx.GraphModule) -> tuple[str, Stack] | None:
    ending: Any = getattr(module, "compile_subgraph_reason", None)
    return (ending.reason, ending.user_stack) if ending and ending.graph_break else None


def makes_history(module: fx.GraphModule) -> bool:
    """Whether autograd records any op of one of Dynamo's graphs."""
    values = (node.meta.get("example_value") for node in module.graph.nodes if node.op != "placeholder")
    return any(getattr(leaf, "grad_fn", None) for leaf in torch.utils._pytree.tree_leaves(list(values)))


def final_grad_mode(module: fx.GraphModule, initial: bool) -> bool:
    switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    return bool(switches[-1].args[0]) if switches else initial


def is_wrapped_number(placeholder: fx.Node) -> bool:
    """Dynamo passes a Python float that has changed between calls as a 0-dim tensor."""
    argument = placeholder.meta.get("grapharg")
    return bool(argument and argument.pass_arg_as_tensor and not argument.is_tensor)


def input_name(placeholder: fx.Node) -> str:
    """Where Dynamo found an input, such as `L['self']._modules['fc']._parameters['weight']`."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    return source.name if source else placeholder.name
