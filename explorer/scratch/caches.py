"""Where the compilers keep their caches: the variable that moves each, and the folder that it has otherwise."""

from __future__ import annotations

import os

_GPU_CACHES = {
    "TRITON_CACHE_DIR": "~/.triton",
    "CUDA_CACHE_PATH": "~/.nv",
    "PYTORCH_KERNEL_CACHE_PATH": "~/.cache/torch/kernels",
}
_EXTENSIONS = "TORCH_EXTENSIONS_DIR"


def gpu_cache_folders() -> list[str]:
    """The folders that compiling for a GPU writes to."""
    folders = [_folder(variable, default) for variable, default in _GPU_CACHES.items()]
    return [*folders, _folder("TRITON_HOME", "~/.triton")]


def extensions_folder() -> str:
    """The folder in which torch builds C++ extensions."""
    return _folder(_EXTENSIONS, "~/.cache/torch_extensions")


def caches_moved_into(folder: str) -> dict[str, str]:
    """The variables that give a new process all of its caches under `folder`."""
    return {name: os.path.join(folder, name) for name in ("TORCHINDUCTOR_CACHE_DIR", _EXTENSIONS, *_GPU_CACHES)}


def _folder(variable: str, default: str) -> str:
    return os.environ.get(variable) or os.path.expanduser(default)
