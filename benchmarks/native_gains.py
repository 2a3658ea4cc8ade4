"""What the bridge saves of a first step, and what direct launches save of each later one. It needs a GPU.

python benchmarks/native_gains.py llama_decode
"""

from __future__ import annotations

import os
import sys
import tempfile
from unittest import mock

from against_compile import Model

from explorer.execute.nvfuser.native.bridge import SWITCH
from explorer.scratch.caches import KERNEL_CACHE


def main() -> None:
    model, runners = Model(sys.argv[1]), {}
    model.seconds(model.module)
    for name, switch in (("with both", "1"), ("with neither", "0")):
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(os.environ, {SWITCH: switch, KERNEL_CACHE: folder}),
            mock.patch.dict("explorer.execute.building.compiled_partition._outcomes", clear=True),
        ):
            runners[name] = model.runner("ours")
            print(f"first call {name}: {model.seconds(runners[name]):.1f} s", flush=True)
    print("step in ms:", model.milliseconds(runners))


if __name__ == "__main__":
    main()
