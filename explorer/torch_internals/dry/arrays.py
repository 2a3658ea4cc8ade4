"""NumPy copies of made-up weights, which refuse to be used once their dry run is over."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy

from explorer.errors import ExplorerError


def expiring_arrays() -> Any:
    """Makes the array type of one dry run. Setting its `has_expired` ends all arrays of that type."""
    return type("MadeUpWeights", (_Expiring,), {})


class _Expiring(numpy.ndarray):
    has_expired = False

    def __array_function__(self, *call: Any) -> Any:  # numpy.save and its kin come here before they open the file
        return _refuse() if self.has_expired else super().__array_function__(*call)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array.view(type(self)) if array.ndim else array[()]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._values().__reduce_ex__(protocol)

    def tofile(self, *args: Any, **kwargs: Any) -> None:
        self._values().tofile(*args, **kwargs)

    def tobytes(self, *args: Any, **kwargs: Any) -> bytes:
        return self._values().tobytes(*args, **kwargs)

    def _values(self) -> numpy.ndarray:
        return _refuse() if self.has_expired else self.view(numpy.ndarray)


def _refuse() -> NoReturn:
    raise ExplorerError("This array is a copy of a dry run's weights. They were never computed, so it has no values.")
