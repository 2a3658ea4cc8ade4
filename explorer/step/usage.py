"""How the user runs a step, as far as its ops do not tell."""

from __future__ import annotations

from dataclasses import dataclass

from explorer.capture.dynamo.as_written import OwnCompiles
from explorer.graph.origin import Origin


@dataclass(frozen=True)
class Loading:
    """The work of getting one step's data ready, as measured on this machine in one process.

    workers: the processes that a DataLoader shares it among, or None if it is no DataLoader's.
    """

    origin: Origin | None
    seconds: float
    workers: int | None = None


@dataclass(frozen=True)
class Usage:
    """Only a script shows all of these.

    compiles: it goes through torch.compile. replays: as CUDA graphs.
    autocasts: the model is called under autocast.
    library: the package whose loop it runs in, such as "lightning".
    call: the user's innermost line as the model is called.
    """

    compiles: bool = False
    replays: bool = False
    is_script: bool = False
    autocasts: bool = False
    library: str = ""
    shapes_vary: bool = False
    is_generation: bool = False
    loading: Loading | None = None
    call: Origin | None = None

    @classmethod
    def seen(cls, *, has_compiled_module: bool = False) -> Usage:
        """What a dry run has seen of the code's own torch.compile."""
        options = OwnCompiles.current.options if OwnCompiles.current else None
        return cls(has_compiled_module or options is not None, bool(options and options.get("triton.cudagraphs")))
