"""Every row of the table, in every dtype that it takes, builds a real FusionDefinition."""

import pytest
import torch

from explorer.execute.nvfuser.compiled_fusion import definition
from explorer.execute.nvfuser.fusion import Fusion
from explorer.graph.recipe import Cast, Recipe, RecipeStep, Ref
from explorer.graph.spec import TensorSpec
from explorer.primitives.definition import NARROW_INTEGERS, NVFUSER_DTYPES
from explorer.primitives.lookups import Positions
from explorer.primitives.table import PRIMITIVES, objection

X, Y, MASK, ROWS, PLACES = map(Ref, range(5))
BINARY = "atan2 add mul sub div fmod remainder pow bitwise_and bitwise_or bitwise_xor maximum minimum eq ne lt le gt ge"
ARGUMENTS = {
    **dict.fromkeys(BINARY.split(), ((X, Y), (2, 4))),
    **dict.fromkeys(["sum", "amax", "amin", "prod"], ((X, (1,)), (2,))),
    **dict.fromkeys(["var", "var_mean"], ((X, (1,), 1), (2,))),
    **dict.fromkeys(["rand_like", "normal"], ((), (2, 4))),
    "view": ((X,), (8,)),
    "slice": ((X, 1, 1), (2, 2)),
    "strided_slice": ((X, 1, 0, 3, 4), (2, 2)),
    "index_select": ((X, ROWS, 0, 2, Positions.FROM_EITHER_END), (3, 4)),
    "gather": ((X, PLACES, 1, 4, Positions.FROM_START), (2, 3)),
    "transpose": ((X, (1, 0)), (4, 2)),
    "squeeze": ((X, ()), (2, 4)),
    "broadcast_in_dim": ((X, (1, 2)), (3, 2, 4)),
    "where": ((MASK, X, 1), (2, 4)),
    "convert_element_type": ((MASK, Cast.USER), (2, 4)),
    "full": ((1,), (2, 4)),
    "iota": ((1, 2), (4,)),
    "cat": ((0, X, Y), (4, 4)),
    "pad": ((X, (1, 1), 1), (2, 6)),
}


def spec(shape, dtype):
    return TensorSpec.of(torch.empty(shape, dtype=dtype))


def recipes(row):
    args, shape = ARGUMENTS.get(row.name, ((X,), (2, 4)))
    for dtype in row.dtypes:
        inputs = spec((2, 4), dtype), spec((2, 4), dtype), spec((2, 4), torch.bool)
        inputs += spec((3,), torch.int32), spec((2, 3), torch.int64)
        if row.name == "to_float8":
            inputs = spec((2, 4), torch.float32), *inputs[1:]
        tensors = [item.empty().fill_(1) for item in inputs]
        try:
            result = row.in_torch(spec(shape, dtype), *RecipeStep(row.name, args, inputs[0]).bind(tensors))
        except RuntimeError:
            continue  # torch has no such op either, so no graph holds it
        steps = [RecipeStep(row.name, args, spec(shape, (result[0] if row.name == "var_mean" else result).dtype))]
        if row.name == "var_mean":
            steps.append(RecipeStep("getitem", (Ref(len(inputs)), 1), steps[0].spec))
        recipe = Recipe(inputs, tuple(steps), (Ref(len(inputs) + len(steps) - 1),))
        if objection(steps[0], recipe.specs) is None:
            yield recipe


@pytest.mark.nvfuser
@pytest.mark.parametrize("name", [name for name in PRIMITIVES if name != "getitem"])
def test_lowering_builds_with_torchs_dtype(name):
    built = 0
    for recipe in recipes(PRIMITIVES[name]):
        fd = definition(Fusion.whole(recipe))
        dtype = recipe.output_specs[0].dtype
        assert fd.fusion.outputs()[0].dtype().name == NVFUSER_DTYPES[torch.int32 if dtype in NARROW_INTEGERS else dtype]
        built += 1
    assert built
