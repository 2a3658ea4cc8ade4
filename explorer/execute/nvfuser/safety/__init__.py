"""Shows that a kernel stays within its tensors, and moves only aligned vectors, before it is launched.

`gate.py` holds each new launch back, through `hooks.py`. `memory.py` says what its arguments own, `accesses.py` reads
from its CUDA source where it loads and stores, and `proof.py` holds the one against the other.

An exported module carries these files as one. So they import only one another and torch, and share no top-level name.
"""
