"""The executors, what each needs, and which one "auto" takes."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import shutil
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from explorer.errors import ExplorerError
from explorer.execute.kernel import Executor, Kernel, NativeExecutor, Options
from explorer.execute.nvfuser import executor as nvfuser
from explorer.execute.nvfuser.native import direct, targets
from explorer.execute.nvfuser.parallel import build_together
from explorer.execute.recipes.algebra import simplified, with_sums_from_zero
from explorer.graph.recipe import Recipe
from explorer.primitives.table import run_in_torch
from explorer.torch_internals.inductor import inductor_compile, inductor_cpp_compilers

INSTALL_NVFUSER = (
    "nvFuser's wheel is built for torch 2.10 on x86-64 Linux with Python 3.12. In such an environment, run "
    '`pip install "torch==2.10.*" nvfuser-cu128-torch210==0.2.36.dev20260301`, which is the extra [nvfuser].'
)
_OLDEST_FOR_TRITON = 70


class _Obstacle(NamedTuple):
    """What keeps an executor from running."""

    cause: str  # a clause
    cure: str  # whole sentences


def _build_aten(recipe: Recipe, inputs: Sequence[torch.Tensor], options: Options) -> Kernel:
    # Not simplified, so that it rounds where eager does.
    return Kernel(lambda tensors: run_in_torch(recipe, *tensors))


def _build_inductor(recipe: Recipe, inputs: Sequence[torch.Tensor], options: Options) -> Kernel:
    # The casts that are left in a recipe are meant, and its primitives are not to be matched back into ops.
    settings = {"emulate_precision_casts": True, "pattern_matcher": False, "use_fast_math": options.fast_math}
    recipe = with_sums_from_zero(simplified(recipe))
    compiled = inductor_compile(functools.partial(run_in_torch, recipe), inputs, settings)
    return Kernel(lambda tensors: compiled(*tensors))


@functools.cache
def nvfuser_problem() -> str | None:
    """Says why nvFuser cannot be imported, as a clause, or gives None if it can."""
    if importlib.util.find_spec("nvfuser_direct") is None:
        return "nvFuser is not installed"
    try:
        importlib.import_module("nvfuser_direct")
    except (ImportError, OSError) as error:
        return f"the installed nvFuser does not load beside torch {torch.__version__} ({error})"
    return None


def _why_not_this_gpu(device: torch.device, dtypes: Collection[torch.dtype]) -> _Obstacle | None:
    own = targets.architecture(device)
    if own < targets.OLDEST:
        return _Obstacle(
            f"this GPU is sm_{own}, and nvFuser needs sm_{targets.OLDEST}", 'executor="aten" runs on any GPU.'
        )
    if own not in targets.nvrtc_architectures():
        return _Obstacle(
            f"this GPU is sm_{own}, which the NVRTC that came with nvFuser cannot compile for",
            'Use executor="inductor", or a build of nvFuser for a newer CUDA.',
        )
    if own < targets.OLDEST_WITH_BFLOAT16 and torch.bfloat16 in dtypes:
        return _Obstacle(
            f"this GPU is sm_{own}, and bfloat16 needs sm_{targets.OLDEST_WITH_BFLOAT16} (Inductor also leaves a "
            "partition that reads or writes it to eager; float16 fuses with both)",
            "Use float16 or float32.",
        )
    return None


def _why_not_nvfuser(device: torch.device, dtypes: Collection[torch.dtype]) -> _Obstacle | None:
    problem = nvfuser_problem()
    install = f" {INSTALL_NVFUSER}" if problem else ""
    if device.type == "cuda":
        return _Obstacle(problem, INSTALL_NVFUSER) if problem else _why_not_this_gpu(device, dtypes)
    if torch.cuda.is_available():
        return _Obstacle(f"the tensors are on {device}", f'Move the module and its inputs with .to("cuda").{install}')
    also = f", and {problem}" if problem else ""
    return _Obstacle(
        f"there is no CUDA GPU{also}", f'It needs an NVIDIA GPU; executor="inductor" fuses on a CPU.{install}'
    )


def _why_not_inductor(device: torch.device, dtypes: Collection[torch.dtype]) -> _Obstacle | None:
    if device.type == "cuda":
        if not importlib.util.find_spec("triton"):
            return _Obstacle("Triton is not installed", "Run `pip install triton`.")
        if (own := targets.architecture(device)) < _OLDEST_FOR_TRITON:
            return _Obstacle(
                f"this GPU is sm_{own}, and Triton needs sm_{_OLDEST_FOR_TRITON}", 'executor="aten" runs on any GPU.'
            )
    if device.type == "cpu" and not any(map(shutil.which, inductor_cpp_compilers())):
        name = inductor_cpp_compilers()[0]
        return _Obstacle(
            "there is no C++ compiler", f"Install {name}, or name another in the CXX environment variable."
        )
    return None


_NVFUSER = NativeExecutor(
    "nvfuser",
    nvfuser.build,
    nvfuser.search,
    build_together=build_together,
    quickened=direct.launched_directly,
    restored=direct.restored,
    toolchain=direct.toolchain,
    rescue=nvfuser.rescue,
)
_EXECUTORS = {
    "nvfuser": (_NVFUSER, _why_not_nvfuser),
    "inductor": (Executor("inductor", _build_inductor), _why_not_inductor),
    "aten": (Executor("aten", _build_aten), lambda device, dtypes: None),
}


def choose(wanted: str | Executor, device: torch.device, dtypes: Collection[torch.dtype] = ()) -> Executor:
    """Gives the executor that is `wanted`, or raises with the reason that it cannot run.

    "auto" takes the first that can run, and only it looks at the program's `dtypes`.
    """
    if device.type == "meta":
        raise ExplorerError("Meta tensors hold no data, so this plan cannot run. Capture it with real tensors.")
    if isinstance(wanted, Executor):
        return wanted
    if wanted != "auto":
        executor, why_not = _EXECUTORS[wanted]
        if obstacle := why_not(device, ()):
            raise ExplorerError(f"The {wanted} executor cannot run here: {obstacle.cause}. {obstacle.cure}")
        return executor
    skipped = []
    for executor, why_not in _EXECUTORS.values():
        if not (obstacle := why_not(device, dtypes)):
            break
        skipped.append(f"{executor.name} cannot run: {obstacle.cause}")
    return replace(executor, reason="; ".join(skipped) or "it is the first choice")
