"""The table against the 66 nvprims of PyTorch 2.0.1."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F

import explorer
from explorer.primitives.table import NVPRIMS, PRIMITIVES

ORIGINAL = json.loads((Path(__file__).parents[1] / "reference" / "ops.json").read_text())["ops"]


def test_the_nvprims_rows_are_the_original_66():
    rows = {name for name, row in PRIMITIVES.items() if row.op_set == NVPRIMS}
    assert len(ORIGINAL) == 66
    # Batch norm is decomposed here, and getitem was supported without being an nvprim.
    assert (rows - {"getitem"}) | {"native_batch_norm"} == {op["name"] for op in ORIGINAL}


def test_the_same_primitives_are_views():
    views = {name for name, row in PRIMITIVES.items() if row.op_set == NVPRIMS and row.is_view}
    assert views == {op["name"] for op in ORIGINAL if op["is_view"]}


def test_batch_norm_decomposes_into_nvprims_and_fuses_alone():
    program = explorer.capture(lambda x: F.batch_norm(x, None, None, training=True), torch.rand(4, 3, 5))
    ops = program.partition(explorer.Rules(ops="nvprims")).to_dict()["graphs"]["forward"]["ops"]
    (norm,) = (op for op in ops if "batch_norm" in op["target"])
    assert (norm["support"], norm["partitions"]) == ("nvprims", [0])
