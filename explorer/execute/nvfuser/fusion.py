"""One stage, compiled by nvFuser."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from explorer.execute.nvfuser.source import definition_source
from explorer.execute.nvfuser.stage import Stage

VECTOR_BYTES = 16


def definition(stage: Stage) -> Any:
    """A real `FusionDefinition`. Building one needs no GPU."""
    import nvfuser_direct

    namespace = {"DataType": nvfuser_direct.DataType}
    exec(definition_source(stage, "define"), namespace)
    fd = nvfuser_direct.FusionDefinition()
    fd.__enter__()
    try:
        namespace["define"](fd)
    finally:
        fd.__exit__(None, None, None)  # given the exception, it would print it
    return fd


class Fusion:
    """nvFuser cuts it into kernels, and schedules them."""

    def __init__(self, stage: Stage, fast_math: bool) -> None:
        import nvfuser_direct

        self._cache = nvfuser_direct.FusionExecutorCache(definition(stage).fusion)
        flags = ["fast_math"] if fast_math else []
        self.run = functools.partial(self._cache.execute, device=stage.recipe.device.index, _enable_options=flags)

    def cuda_source(self, inputs: Sequence[torch.Tensor]) -> str:
        return self._cache.get_cuda_kernel(inputs)  # type: ignore[no-any-return]


class Scheduled:
    """A kernel with a fixed schedule. nvFuser checks it on each launch, which takes the host 30 to 100 µs more."""

    def __init__(self, stage: Stage, fd: Any, parameters: tuple[Any, Any, Any], usual: Callable[[], Fusion]) -> None:
        import nvfuser_direct

        self._fd, self._settings, self._usual = fd, parameters[:2], functools.cache(usual)
        self._returned = [at for at, window in enumerate(stage.writes) if not window.spec]
        self._parameters, self._kernel = parameters, nvfuser_direct.KernelExecutor()

    def run(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if any(tensor.data_ptr() % VECTOR_BYTES for tensor in inputs):
            return self._usual().run(inputs)  # type: ignore[no-any-return]
        if not self._kernel.is_compiled():
            self._kernel.compile(self._fd.fusion, inputs, *self._parameters)
        outputs = self._kernel.run(inputs, *self._settings)
        return [outputs[at] for at in self._returned]

    def cuda_source(self, inputs: Sequence[torch.Tensor]) -> str:
        return self._fd.fusion.print_kernel(self._settings[1])  # type: ignore[no-any-return]
