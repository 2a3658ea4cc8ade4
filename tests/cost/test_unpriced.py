import pytest
import torch
from torch.utils.flop_counter import register_flop_formula

import explorer
from explorer.cost.calibration import calibration_for
from explorer.cost.pricing import Priced, Pricing
from explorer.cost.timeline import events_of
from explorer.cost.unpriced import _ARITHMETIC, unpriced_in, unpriced_notes


@torch.library.custom_op("unpriced::my_attention", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@torch.library.custom_op("unpriced::scale", mutates_args=("x",))
def scale(x: torch.Tensor) -> None:
    x.mul_(2)


@torch.library.custom_op("unpriced::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return x @ x


opaque.register_fake(torch.empty_like)
square.register_fake(torch.empty_like)
register_flop_formula(torch.ops.unpriced.square)(lambda x, out_shape: 2 * x[0] ** 3)
X = torch.empty(4096, 4096, device="meta")


def launched_by(plan, eager=False):
    events = events_of(plan.grouping, Pricing.of(plan.grouping), eager)
    return [event.cause for event in events if isinstance(event.cause, Priced)]


def unpriced_of(plan):
    eager, planned = (unpriced_in(launched_by(plan, eager)) for eager in (True, False))
    assert [(each.op, each.source, each.calls) for each in eager] == [(x.op, x.source, x.calls) for x in planned]
    return eager


@pytest.mark.parametrize(
    ("fn", "op"),
    [
        (lambda x: opaque(x), "unpriced.my_attention"),
        (lambda x: torch.linalg.cholesky_ex(x).L, "aten.linalg_cholesky_ex"),
        (lambda x: torch.cdist(x, x, p=1), "aten._cdist_forward"),
        (lambda x: torch.fft.rfft(x), "aten._fft_r2c"),
    ],
)
def test_an_op_of_unknown_cost_is_listed_and_takes_an_empty_kernels_time(fn, op):
    plan = explorer.capture(fn, X, gpu="H100").partition()
    [entry] = unpriced_of(plan)
    assert (entry.op, entry.source, entry.calls) == (op, f"test_unpriced.py:{fn.__code__.co_firstlineno}", 1)
    assert plan.predict().eager == plan.predict().fused == calibration_for("H100").rates["eager"].fixed
    assert [each.group.kind for each in launched_by(plan)] == ["eager"]


def test_the_calls_of_a_line_are_one_entry():
    def repeated(x):
        for _ in range(3):
            x = opaque(x.sin())
        return x

    [entry] = unpriced_of(explorer.record(repeated, torch.ones(4)).partition())
    assert str(entry) == f"unpriced.my_attention at {entry.source} (3 calls)"


def test_an_op_that_writes_goes_by_its_own_name_under_both_fusers():
    def scaled(x):
        y = x.sin()
        scale(y)
        return y.cos()

    program = explorer.capture(scaled, X, gpu="H100")
    for plan in (program.partition(), program.inductor()):
        assert [each.op for each in unpriced_of(plan)] == ["unpriced.scale"]
        assert "scale" in plan.why("sin", "cos").text


def test_a_flop_formula_prices_a_custom_op():
    custom, known = (explorer.capture(fn, X, gpu="H100").partition() for fn in (lambda x: square(x), lambda x: x @ x))
    assert unpriced_of(custom) == ()
    assert custom.predict().eager == pytest.approx(known.predict().eager, rel=0.25)


def test_a_collective_has_its_bytes_and_a_sentence_of_its_own():
    def gathered(x):
        ops = torch.ops._c10d_functional
        return opaque(ops.wait_tensor(ops.all_gather_into_tensor(x, 4, "0")))

    collective, custom = found = unpriced_of(explorer.capture(gathered, X, gpu="H100").partition())
    assert (collective.kind, collective.bytes, custom.kind) == ("collective", 4 * X.nbytes, "custom")
    ops, communication = unpriced_notes(found)
    assert "my_attention" in ops and "all_gather" not in ops
    assert "1 collective of 268 MB" in communication


@pytest.mark.parametrize("name", ["_weight_norm_interface", "_weight_norm_interface_backward", "resolve_conj"])
def test_a_name_that_only_contains_a_solvers_is_priced(name):
    assert not _ARITHMETIC.fullmatch(f"aten.{name}")


@pytest.mark.parametrize("name", ["cholesky", "_cholesky_solve_helper", "triangular_solve", "_linalg_eigh", "svd"])
def test_a_solver_is_unpriced(name):
    assert _ARITHMETIC.fullmatch(f"aten.{name}")
