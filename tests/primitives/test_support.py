"""Verdicts against those of PyTorch 2.0.1, and the reasons of unsupported ops."""

import json
from pathlib import Path

import pytest
import torch
from reference import cases

import explorer

REFERENCE = Path(__file__).parents[1] / "reference"
EXPECTED = json.loads((REFERENCE / "expected.json").read_text())
VERDICTS = json.loads((REFERENCE / "op_verdicts.json").read_text())

# Probes that today's torch traces to other aten ops. Each has the ops that are gone, and those that came instead.
TRACED_DIFFERENTLY = {
    # One op, where tracing used to record two.
    "detach": (["aten.detach.default"], []),
    # The number is no longer made into a tensor first.
    "scalar_base_pow": (["aten.lift_fresh_copy.default", "aten.pow.Tensor_Tensor"], [("aten.pow.Scalar", True)]),
    # Functionalization has its own batch norm, which needs no empty tensor.
    "instance_norm": (
        ["aten.empty.memory_format", "aten.native_batch_norm.default"],
        [("aten._native_batch_norm_legit.no_stats", True)],
    ),
}


def ops_of(fn, *args, rules=None):
    return explorer.capture(fn, *args).partition(rules).to_dict()["graphs"]["forward"]["ops"]


def verdicts_of(builder):
    fn, args = builder()
    return [(op["target"], op["support"] == "nvprims") for op in ops_of(fn, *args)]


def test_every_case_and_probe_has_a_reference():
    assert (cases.CASES.keys(), cases.OP_PROBES.keys()) == (EXPECTED.keys(), VERDICTS.keys())


@pytest.mark.parametrize("name", EXPECTED)
def test_cases(name):
    assert verdicts_of(cases.CASES[name]) == list(zip(EXPECTED[name]["aten"], EXPECTED[name]["nvprims"], strict=True))


@pytest.mark.parametrize("name", [name for name in VERDICTS if name not in TRACED_DIFFERENTLY])
def test_probes(name):
    assert verdicts_of(cases.OP_PROBES[name]) == list(map(tuple, VERDICTS[name]))


@pytest.mark.parametrize("name", TRACED_DIFFERENTLY)
def test_probes_that_trace_differently_differ_in_no_other_way(name):
    gone, new = TRACED_DIFFERENTLY[name]
    expected = list(map(tuple, VERDICTS[name]))
    verdicts = verdicts_of(cases.OP_PROBES[name])
    for target in gone:
        expected.remove(next(pair for pair in expected if pair[0] == target))
    assert sorted(verdicts) == sorted(expected + new)


@pytest.mark.parametrize(
    ("fn", "x", "support", "words"),
    [
        (torch.digamma, torch.ones(4), "none", "the primitive digamma"),
        (lambda x: x @ x, torch.ones(4, 4), "none", "matrix product"),
        (torch.sin, torch.ones([2] * 9), "none", "rank 9"),
        (torch.sin, torch.ones(4, dtype=torch.complex64), "none", "complex64"),
        (lambda x: x.to(torch.int16), torch.ones(4), "none", "int16"),
        (torch.sin, torch.ones(0), "none", "no elements"),
        (lambda x: x[1:], torch.ones(4), "nvfuser", "the primitive slice"),
        (lambda x: x.log_softmax(0), torch.ones(4), "nvfuser", "ops to skip"),
    ],
)
def test_an_op_that_is_not_lowered_says_why(fn, x, support, words):
    (op,) = ops_of(fn, x, rules=explorer.Rules(ops="nvprims"))
    assert op["support"] == support
    assert words in op["reason"]


def test_support_does_not_depend_on_the_rules():
    fn, args = cases.CASES["split_silu_mul"]()
    for rules in (explorer.Rules(), explorer.Rules("nvprims", True, "eager", eager="silu")):
        assert [op["support"] for op in ops_of(fn, *args, rules=rules)] == ["nvfuser", "nvprims", "nvprims"]
