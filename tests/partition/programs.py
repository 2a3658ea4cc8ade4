"""Programs for the partition tests: the reference cases by name, and seeded random ones."""

import functools
import random

import torch
import torch.nn.functional as F
from reference import cases

import explorer

SETTINGS = [
    explorer.Rules(ops, single_op, views)
    for ops in ("nvfuser", "nvprims")
    for single_op in (False, True)
    for views in ("free", "trim", "compute", "eager")
]


@functools.cache
def case(name):
    fn, args = cases.CASES[name]()
    return explorer.capture(fn, *args)


def plan_of(fn, *args, **rules):
    return explorer.capture(fn, *args).partition(explorer.Rules(**rules))


def forward(plan):
    return plan.grouping.graphs["forward"]


def partitions(plan, graph="forward"):
    return [partition["ops"] for partition in plan.to_dict()["graphs"][graph]["partitions"]]


def _spread(results):
    return [result.expand(4, 4) for result in results]


# Each takes two 4x4 tensors and gives a list of them. All are bounded and continuous, so errors do not build up.
_STEPS = [
    lambda a, b: [a.sin()],
    lambda a, b: [a.tanh()],
    lambda a, b: [a.relu()],
    lambda a, b: [(a + b) * 0.5],
    lambda a, b: [a * b.cos()],
    lambda a, b: [torch.lerp(a, b, 0.25)],
    lambda a, b: [torch.maximum(a, b)],
    lambda a, b: [a.t()],
    lambda a, b: [a.reshape(2, 8).reshape(4, 4)],
    lambda a, b: [a - b[0]],
    lambda a, b: [a.softmax(1)],
    lambda a, b: [F.layer_norm(a, (4,), eps=1.0)],
    lambda a, b: [a + torch.ones_like(b)],
    lambda a, b: [a.double().cos().float()],
    lambda a, b: [torch.cat([a.split(2)[1], b[:2]])],
    lambda a, b: [a.mean(0, keepdim=True) + b],
    lambda a, b: _spread(torch.var_mean(a.sin(), 1)),
    lambda a, b: [value + b for value in torch.var_mean(a.cos(), 0)],
    lambda a, b: [value * b.cos() for value in a.aminmax(dim=0)],
    lambda a, b: [a.sort(1).values],
    lambda a, b: [a.cummax(0).values],
    lambda a, b: [a.cumsum(0)],
    lambda a, b: [a.sin() @ b],
]


def random_function(seed):
    """A function of three 4x4 tensors that returns every value it does not use, and some that it does."""

    def fn(*inputs):
        rng = random.Random(seed)
        values, unused = list(inputs), set()
        for _ in range(rng.randint(2, 18)):
            window = rng.choice((2, 4, len(values)))
            picks = [rng.randrange(max(len(values) - window, 0), len(values)) for _ in "ab"]
            results = rng.choice(_STEPS)(*(values[pick] for pick in picks))
            if rng.random() < 0.85:
                unused.discard(picks[0])
            unused.update(range(len(values), len(values) + len(results)))
            values += results
        return [values[index] for index in sorted(unused)]

    generator = torch.Generator().manual_seed(seed)
    return fn, [torch.rand(4, 4, generator=generator) for _ in range(3)]


@functools.cache
def random_program(seed):
    fn, args = random_function(seed)
    return explorer.capture(fn, *args)


def random_what_if(seed):
    rng = random.Random(seed)
    names = [op.name for op in forward(random_program(seed).partition()).graph.ops]
    picked = {name: [] for name in ("eager", "as_view", "as_compute", "alone")}
    for name in rng.sample(names, len(names) // 3):
        picked[rng.choice(list(picked))].append(name)
    return explorer.Rules(views=rng.choice(("free", "trim", "trim", "eager")), **picked)
