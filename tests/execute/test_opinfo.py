"""torch's own samples: each that fuses must match eager, and an op that is known to fuse must go on fusing."""

import json

import pytest
from opinfo_sweep import EXTENTS, FUSING, OPS, check, fusing

from explorer.execute.building.executors import nvfuser_problem
from explorer.execute.kernel import Executor, Kernel
from explorer.execute.nvfuser.compiled_fusion import definition
from explorer.execute.nvfuser.rewrites.arrangements import arrangements
from explorer.execute.recipes.algebra import simplified
from explorer.graph.spec import dtype_name
from explorer.primitives.table import run_in_torch

pytestmark = pytest.mark.slow
KNOWN = json.loads(FUSING.read_text())


def build(recipe, inputs, options):
    """What nvFuser is given, run by torch. Where nvFuser is installed, its definition is built too."""
    recipe = simplified(recipe)
    for fusion in () if nvfuser_problem() else next(arrangements(recipe)).fusions:
        assert len(definition(fusion).fusion.outputs()) == len(fusion.writes)
    return Kernel(lambda tensors: run_in_torch(recipe, *tensors))


@pytest.mark.parametrize(
    ("executor", "device"),
    [
        pytest.param(Executor("simplified", build), "cpu", id="cpu"),
        pytest.param("nvfuser", "cuda", id="nvfuser", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("name", OPS)
def test_samples_match_eager(name, executor, device):
    found, known = fusing(name, device, lambda sample: check(name, sample, executor, device)), KNOWN.get(name, {})
    if device == "cpu":
        for dtype, extent in known.items():
            now = found.get(dtype, "none")
            assert EXTENTS.index(now) >= EXTENTS.index(extent), f"{dtype} samples fused: {extent} before, {now} now"
    elif known.keys() & set(map(dtype_name, OPS[name].supported_dtypes(device))):
        # A GPU gets other samples, and torch picks other aten ops for some, so only this much carries over.
        assert found, "it fuses on a CPU, and no sample does here"
    if not found:
        pytest.skip("no sample fuses, and none is known to")
