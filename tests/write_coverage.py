"""Writes docs/coverage.md, and the list of OpInfo ops that must go on fusing.

Run `python tests/write_coverage.py` with the oldest torch that is supported. It takes several minutes.
"""

import collections
import contextlib
import json
import warnings
from pathlib import Path

import torch

import explorer
from explorer.graph.spec import dtype_name
from explorer.primitives.table import ANY, FLOATS, MAX_RANK, NUMBERS, PRIMITIVES, REALS

PAGE = Path(__file__).parents[1] / "docs" / "coverage.md"
HEAD = f"""# Op coverage

`python tests/write_coverage.py` writes this page from the code. An op is lowered only if it decomposes wholly into
the primitives below, so its colour can depend on its arguments; `plan.why(op)` gives the verdict for one call. No
primitive takes a tensor with no elements or of a rank above {MAX_RANK}. [figures.md](figures.md#correctness)
has the results of running these ops on the GPU.

## Primitives

| Op set | Dtypes | Primitives |
|---|---|---|
"""
DTYPE_SETS = {ANY: "all but float8", REALS: "float, integer, bool", NUMBERS: "float, integer", FLOATS: "float"}
SUPPORT = {"nvprims": "Lowered in both op sets", "nvfuser": 'Lowered only with `ops="nvfuser"`'}


def primitives_section():
    rows = collections.defaultdict(list)
    for row in PRIMITIVES.values():
        dtypes = DTYPE_SETS.get(row.dtypes) or ", ".join(sorted(map(dtype_name, row.dtypes)))
        rows[row.op_set, dtypes].append(row.name)
    return HEAD + "".join(f"| {a} | {b} | {listed(rows[a, b])} |\n" for a, b in sorted(rows, reverse=True))


def listed(names):
    return ", ".join(f"`{name.removeprefix('aten.')}`" for name in sorted(names))


def verdicts():
    """For each aten op and dtype, the supports that its samples got."""
    from opinfo_sweep import DTYPES, OPS, as_program, samples

    seen = collections.defaultdict(lambda: collections.defaultdict(set))
    for name in OPS:
        for dtype in DTYPES:
            for sample in samples(name, dtype, "cpu", 3):
                fn, tensors = as_program(name, sample)
                with contextlib.suppress(explorer.ExplorerError), warnings.catch_warnings(action="ignore"):
                    for op, verdict in explorer.capture(fn, *tensors).explored.step.verdicts["forward"].items():
                        kind = str(getattr(op.target, "overloadpacket", ""))
                        if kind.startswith("aten."):
                            seen[kind][dtype_name(dtype)].add(verdict.support)
    return seen


def ops_section():
    lowered, eager = collections.defaultdict(list), []
    for kind, by_dtype in verdicts().items():
        supports = set().union(*by_dtype.values())
        if best := next((support for support in SUPPORT if support in supports), None):
            lowered[best, ", ".join(sorted(name for name, got in by_dtype.items() if got != {"none"}))].append(kind)
        else:
            eager.append(kind)
    text = f"""
## Aten ops

These are the ops that torch {torch.__version__.partition("+")[0]}'s OpInfo samples reach on a CPU,
in float32, bfloat16 and int64. An op is listed under the best verdict that any of its samples got,
with the dtypes of the samples that were lowered.
"""
    for support, title in SUPPORT.items():
        text += f"\n### {title}\n\n| Samples | Ops |\n|---|---|\n"
        text += "".join(f"| {b} | {listed(lowered[a, b])} |\n" for a, b in sorted(lowered) if a == support)
    return text + f"\n### Eager\n\n`plan.why(op)` gives the reason, and what would fuse instead.\n\n{listed(eager)}\n"


def write_fusing():
    from opinfo_sweep import FUSING, OPS, fusing, partitioned

    def most(name):
        return fusing(name, "cpu", lambda sample: partitioned(name, sample, "cpu")[0])

    lines = [f"{json.dumps(name)}: {json.dumps(found)}" for name in sorted(OPS) if (found := most(name))]
    FUSING.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    PAGE.write_text(primitives_section() + ops_section(), encoding="utf-8")
    write_fusing()
