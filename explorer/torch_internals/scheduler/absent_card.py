"""Answers what Inductor asks of a card, and of Triton, where there is neither."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._functorch import partitioners
from torch._inductor import compile_fx, graph, lowering, scheduler, select_algorithm, utils
from torch._inductor.fx_passes import joint_graph, pad_mm
from torch._inductor.runtime.hints import DeviceProperties
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from explorer.torch_internals.fake_cuda import CUDA, retarget
from explorer.torch_internals.scheduler.schedule import OPS

_LARGE_PRODUCT = 2**27  # multiplications; a smaller one takes no longer than the launch of a padding kernel


@contextlib.contextmanager
def absent_card(card: Any, guessed_padding: set[str]) -> Iterator[None]:
    """`card` is a row of the table of cards. Use it inside `fakes_on_cuda`."""
    (major, minor), properties = card.capability, torch.cuda.get_device_properties()
    threads = properties.max_threads_per_multi_processor
    hints = DeviceProperties("cuda", 0, card.sms, 10 * major + minor, major, 65536, threads, 1024, 32)

    def tflops(dtype: torch.dtype) -> float:
        is_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        return (card.half_flops if dtype.itemsize == 2 else (is_tf32 and card.tf32_flops) or card.float_flops) / 1e12

    def pads(match: Any, *operands: Any) -> tuple[Any, ...]:
        guessed_padding.update(match.output_node().meta.get(OPS, ()))
        return operands

    def on_cpu(fold: Any) -> Any:
        def folded(*args: Any) -> None:
            with _OnCpu():
                fold(*args)

        return folded

    def constant(*args: Any, fetch: Any = graph.getattr_recursive) -> Any:
        value = fetch(*args)
        return value.as_subclass(_Constant) if type(value) is torch.Tensor else value

    def atomic_add_is_missing(
        dtype: torch.dtype, is_missing: Any = utils.needs_fallback_due_to_atomic_add_limitations
    ) -> bool:
        return major < 9 if dtype == torch.bfloat16 else is_missing(dtype)

    def passes(module: Any, *args: Any, run: Any = compile_fx._recursive_post_grad_passes, **kwargs: Any) -> None:
        retarget(module.graph)
        run(module, *args, **kwargs)
        retarget(module.graph)

    folder = joint_graph.UniformValueConstantFolder
    answers: list[tuple[Any, str, Any]] = [
        (DeviceProperties, "create", lambda _: hints),
        (CudaInterface, "get_device_properties", lambda *_: properties),
        (CudaInterface, "is_bf16_supported", lambda *_, **__: major >= 8),
        (scheduler, "has_triton", lambda: True),
        (pad_mm, "has_triton" if hasattr(pad_mm, "has_triton") else "has_triton_for_device", lambda *_: True),
        (pad_mm, "get_do_bench", lambda *_: None),
        (pad_mm, "should_pad_bench_key", pads),
        (pad_mm, "get_cached_should_pad", _padding_pays),
        (utils, "get_device_tflops", tflops),
        (utils, "get_gpu_dram_gbps", lambda: card.bandwidth / 1e9),
        (utils, "is_big_gpu", lambda *_: card.sms >= 68),
        (utils, "needs_fallback_due_to_atomic_add_limitations", atomic_add_is_missing),
        (lowering, "needs_fallback_due_to_atomic_add_limitations", atomic_add_is_missing),
        (torch.utils._triton, "triton_hash_with_backend", lambda: ""),
        (joint_graph, "lazy_init", lambda *_, **__: None),
        (folder, "__init__", on_cpu(folder.__init__)),
        (folder, "run", on_cpu(folder.run)),
        # To run a checkpoint's attention again it would ask for the card's generator, which adds no kernel.
        (partitioners, "has_recomputable_rng_ops", lambda _: False),
        (graph, "getattr_recursive", constant),
        (compile_fx, "_recursive_post_grad_passes", passes),
        (select_algorithm, "_ALGORITHM_SELECTOR_CACHE", None),  # it keeps the card's name for its file
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, answer in answers:
            stack.enter_context(mock.patch.object(owner, name, answer))
        yield


def _padding_pays(operands: tuple[Any, ...]) -> bool:
    """Inductor times the product both ways. Padding wins on a large one whose rows of half precision are misaligned."""
    left, right = operands[:2]
    is_misaligned = left.shape[-1] % 8 or right.shape[-1] % 8 or (left.stride(-1) > 1 and left.shape[-2] % 2)
    return left.dtype.itemsize == 2 and bool(is_misaligned) and left.numel() * right.shape[-1] >= _LARGE_PRODUCT


class _OnCpu(TorchFunctionMode):
    """Constants are folded by running their ops on one element."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs or {}))
        return func(*args, **kwargs)


class _Constant(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    device = CUDA
