"""A capture's shortcuts through the split into forward and backward, as far as they suit Inductor."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from unittest import mock

from torch._functorch import partitioners

from explorer.torch_internals.split_shortcuts import split_shortcuts


@contextlib.contextmanager
def split_shortened() -> Iterator[None]:
    """Torch still copies each half itself. A shorter copy would change the names of the nodes that rewrites add."""
    extract = partitioners._extract_graph_with_inputs_outputs
    with split_shortcuts(), mock.patch.object(partitioners, "_extract_graph_with_inputs_outputs", extract):
        yield
