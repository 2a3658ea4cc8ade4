import pytest
import torch
from comparing import BACKENDS, assert_same, backpropagate, compiled, sharing, state_of, tensors_in
from reference import hazards

import explorer

RULES = {
    "default": explorer.Rules(),
    "everything": explorer.Rules(single_op=True, views="compute"),
    "trimmed": explorer.Rules(ops="nvprims", single_op=True, views="trim"),
}


def check(name, executor, device, rules=None, backward=False, calls=2, **options):
    (fn, args), (eager_fn, eager_args) = hazards.CASES[name](device), hazards.CASES[name](device)
    fused = compiled(fn, *args, executor=executor, rules=rules, backward=backward, strict=True, **options)
    is_random = name in hazards.RANDOM
    for _ in range(calls):
        got, expected = fused(*args), eager_fn(*eager_args)
        if name == "cpu_scalar_operand" and executor != "aten":
            # A kernel rounds once, at the end. Eager rounds the product too, and the sum then cancels.
            expected = eager_fn(eager_args[0].float(), eager_args[1]).half()
        assert_same(got, expected, exact=name in hazards.EXACT, values=not is_random)
        assert not is_random or hazards.INVARIANTS[name](got)
        held, eager_held = [*tensors_in(args), *state_of(fn)], [*tensors_in(eager_args), *state_of(eager_fn)]
        assert_same(held, eager_held)
        assert sharing(held + tensors_in(got)) == sharing(eager_held + tensors_in(expected))
        if backward and is_random:
            assert torch.equal(torch.autograd.grad(got.sum(), args)[0], got)
        elif backward:
            backpropagate(got)
            backpropagate(expected)
            assert_same([t.grad for t in held], [t.grad for t in eager_held])


@pytest.mark.parametrize(("executor", "device"), BACKENDS)
@pytest.mark.parametrize("name", hazards.CASES)
def test_forward_matches_eager(name, executor, device):
    check(name, executor, device)


@pytest.mark.parametrize(("executor", "device"), BACKENDS)
@pytest.mark.parametrize("name", sorted(hazards.BACKWARD))
def test_gradients_match_eager(name, executor, device):
    check(name, executor, device, backward=True)


@pytest.mark.parametrize(("executor", "device"), [BACKENDS[0], BACKENDS[-1]])
@pytest.mark.parametrize("rules", ["everything", "trimmed"])
@pytest.mark.parametrize("name", [name for name in hazards.CASES if name != "long_chain"])
def test_other_rules_match_eager(name, rules, executor, device):
    check(name, executor, device, RULES[rules], backward=name in hazards.BACKWARD)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in hazards.CASES if name not in ("cpu_scalar_operand", "long_chain")])
def test_cuda_graphs_match_eager(name):
    check(name, "nvfuser", "cuda", backward=name in hazards.BACKWARD, calls=5, cuda_graph=True)


@pytest.mark.parametrize("name", ["cycle_diamond", "explicit_cast_round_trip"])
def test_inductor_matches_eager(name):
    check(name, "inductor", "cpu")
