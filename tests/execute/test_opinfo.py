"""torch's own samples, for every op that has one that fuses."""

import pytest
from opinfo_sweep import DTYPES, OPS, check, samples

from explorer.execute.building.executors import nvfuser_problem
from explorer.execute.kernel import Executor, Kernel
from explorer.execute.nvfuser.compiled_fusion import definition
from explorer.execute.nvfuser.rewrites.arrangements import arrangements
from explorer.execute.recipes.algebra import simplified
from explorer.primitives.table import run_in_torch

pytestmark = pytest.mark.slow
SAMPLES = 4  # for each op and dtype, spread over all that torch has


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
    fused = [check(name, s, executor, device) for dtype in DTYPES for s in samples(name, dtype, device, SAMPLES)]
    if not any(fused):
        pytest.skip("no sample fuses")
