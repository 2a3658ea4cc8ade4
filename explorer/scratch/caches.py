"""Where the compilers keep their caches: the variable that moves each, and the folder that it has otherwise."""

from __future__ import annotations

import os

KERNEL_CACHE = "FUSION_EXPLORER_CACHE_DIR"
_GPU_CACHES = {
    KERNEL_CACHE: "~/.cache/fusion-explorer",
    "TRITON_CACHE_DIR": "~/.triton",
    "CUDA_CACHE_PATH": "~/.nv",
    "PYTORCH_KERNEL_CACHE_PATH": "~/.cache/torch/kernels",
}
_EXTENSIONS = "TORCH_EXTENSIONS_DIR"


def gpu_cache_folders() -> list[str]:
    """The folders that compiling for a GPU writes to."""
    folders = [_folder(variable, default) for variable, default in _GPU_CACHES.items()]
    return [*folders, _folder("TRITON_HOME", "~/.triton")]


def kernel_cache_folder() -> str:
    """The folder of our own compiled kernels. It lies inside the one that is named, which may hold other files."""
    return os.path.join(_folder(KERNEL_CACHE, _GPU_CACHES[KERNEL_CACHE]), "kernels")


def extensions_folder() -> str:
    """The folder in which torch builds C++ extensions."""
    return _folder(_EXTENSIONS, "~/.cache/torch_extensions")


def caches_moved_into(folder: str) -> dict[str, str]:
    """The variables that give a new process all of its caches under `folder`."""
    return {name: os.path.join(folder, name) for name in ("TORCHINDUCTOR_CACHE_DIR", _EXTENSIONS, *_GPU_CACHES)}


def _folder(variable: str, default: str) -> str:
    return os.path.expanduser(os.environ.get(variable) or default)
