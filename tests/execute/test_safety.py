"""The proof that a launch keeps to its own memory, on kernels that are small enough to check by eye."""

import ast
import inspect
import itertools
import math
import random
import re
from collections import Counter

import pytest

from explorer.execute.export import gate as exporting
from explorer.execute.nvfuser.safety.accesses import with_registers_aligned
from explorer.execute.nvfuser.safety.integers import Divisions, Sum, Variable
from explorer.execute.nvfuser.safety.memory import Buffer, Call, UnsafeKernel
from explorer.execute.nvfuser.safety.proof import prove_safe
from explorer.execute.nvfuser.safety.search import example

ELEMENTS = 100


def prove(body, address=0):
    """Four blocks of 32 threads, of which `i0` is the number, read the floats of T0 and write those of T1."""
    owned = range(4 * ELEMENTS)
    buffers = Buffer("T0", 4, address, owned, range(0)), Buffer("T1", 4, 1024, owned, owned)
    lines = ["__global__ void kernel() {", "int i0;", "i0 = threadIdx.x + (32 * blockIdx.x);", *body.split("|"), "}"]
    prove_safe(Call("\n".join(lines), 4, (4, 1, 1), (32, 1, 1), 64, (), buffers))


def vectors(start, declared=4):
    load = f"loadGlobalToLocal<float, 4, false, CacheOp::Streaming>(&T2[0], &T0[{start}]);"
    return f"Array<float, 4, {declared}> T2;|if ((i0 < 24)) {{|{load}|}}"


def reduction(function, flag):
    return f"Array<float, 1, 1> T2;|{function}<true>(T1[i0], T2[0], add, shared_mem, {flag}, 0.0f, DefaultBlockDim());"


SHARED = "float* T3 = reinterpret_cast<float*>(array + 0);"
SAFE = {
    "a guarded copy": "if ((i0 < 100)) {|T1[i0]|= T0[(99 - i0)];|}",
    "an else": "if ((i0 >= 100)) {|} else {|T1[i0] = 0;|}",
    "a remainder": "T1[(i0 % 100)] = T0[(i0 / 2)];",
    "a loop": "for(int i1 = 0; i1 < 25; ++i1) {|T1[((4 * i1) + blockIdx.x)] = 0;|}",
    "a choice": "T1[0] = (i0 < 100) ? T0[i0] : 0;",
    "vectors": vectors("(4 * i0)"),
    "a reduction's flag": reduction("blockReduce", "(i0 < 100)"),
    "shared memory": f"{SHARED}|T3[(i0 % 16)] = 0;",
}
UNSAFE = {
    "no guard": ("T1[i0] = 0;", "store to T1 at element 100"),
    "a guard that is one out": ("if ((i0 <= 100)) {|T1[i0] = 0;|}", "store to T1 at element 100"),
    "a guard that has ended": ("if ((i0 < 100)) {|}|T1[i0] = 0;", "store to T1"),
    "a guard on another number": ("if ((threadIdx.x < 100)) {|T1[i0] = 0;|}", "store to T1"),
    "the wrong branch": ("if ((i0 < 100)) {|} else {|T1[i0] = 0;|}", "store to T1"),
    "before the start": ("if ((i0 < 100)) {|T1[i0] = T0[(i0 - 1)];|}", "load from T0 at element -1"),
    "a negative remainder": ("T1[((i0 - 1) % 100)] = 0;", "store to T1 at element -1"),
    "a store to an input": ("T0[0] = 0;", "store to T0"),
    "a volatile store": ("*(volatile float*)&T1[i0] = 0;", "store to T1 at element 100"),
    "a vector's last element": (vectors("((4 * i0) + 8)"), "load from T0 at element 100"),
    "a vector out of step": (vectors("((4 * i0) + 1)"), "load from T0 in vectors of 16 bytes"),
    "registers that are not aligned": (vectors("(4 * i0)", declared=1), "T2 in vectors of 16 bytes"),
    "a reduction with no flag": (reduction("blockReduce", "true"), "store to T1"),
    "a function that ignores its flag": (reduction("warp::warpReduceTIDX", "(i0 < 100)"), "store to T1"),
    "an unknown function": (reduction("newReduce", "(i0 < 100)"), "store to T1"),
    "past shared memory": (f"{SHARED}|T3[(i0 % 17)] = 0;", "store to T3 at element 16"),
    "a store at a looked-up place": ("T1[__to_index(T0[0])] = 0;", "depends on data"),
    "an index that changes": ("i0 = 0;|T1[i0] = 0;", "cannot be checked"),
    "an unknown index": ("T1[anything()] = 0;", "cannot be checked"),
    "a pointer that is passed on": ("atomicAdd(&T1[0], 1);", "cannot be checked"),
    "an unknown loop": ("while (true) {|}", "cannot be checked"),
}


@pytest.mark.parametrize("name", SAFE)
def test_a_safe_kernel_passes_until_it_strays(name):
    prove(SAFE[name])
    with pytest.raises(UnsafeKernel, match="store to T1"):
        prove(f"{SAFE[name]}|T1[i0] = 0;")


@pytest.mark.parametrize("name", UNSAFE)
def test_an_unsafe_kernel_is_refused(name):
    body, why = UNSAFE[name]
    with pytest.raises(UnsafeKernel, match=why):
        prove(body)


def test_alignment_follows_the_tensors_address():
    prove(vectors("((4 * i0) + 1)"), address=12)
    with pytest.raises(UnsafeKernel, match="not aligned"):
        prove(vectors("(4 * i0)"), address=12)


def test_registers_are_declared_as_aligned_as_their_vectors():
    declared = with_registers_aligned(vectors("(4 * i0)", declared=1).replace("|", "\n"))
    assert declared == vectors("(4 * i0)").replace("|", "\n")


def random_expression(rng, variables, divisions, depth):
    """A sum, and a function that works it out as C does."""
    if not depth:
        variable, weight, constant = rng.choice(variables), rng.randint(-4, 6), rng.randint(-5, 5)
        return Sum.of(variable) * weight + constant, lambda values: values[variable] * weight + constant
    (a, of_a), (b, of_b) = (random_expression(rng, variables, divisions, depth - 1) for _ in "ab")
    divisor = rng.randint(1, 8)
    quotient, remainder = divisions.divided(a, divisor)
    return rng.choice(
        [
            (a + b, lambda values: of_a(values) + of_b(values)),
            (quotient + b, lambda values: math.trunc(of_a(values) / divisor) + of_b(values)),
            (remainder - b, lambda values: int(math.fmod(of_a(values), divisor)) - of_b(values)),
        ]
    )


def test_the_search_agrees_with_trying_every_value():
    answers = Counter()
    for seed in range(300):
        rng, divisions = random.Random(seed), Divisions()
        variables = [Variable(name, 0, rng.randint(1, 5)) for name in "xyz"]
        (goal, of_goal), (condition, of_condition) = (random_expression(rng, variables, divisions, 2) for _ in "gc")
        points = itertools.product(*(range(variable.most + 1) for variable in variables))
        points = [dict(zip(variables, point, strict=True)) for point in points]
        largest = max((of_goal(point) for point in points if of_condition(point) >= 0), default=None)
        answers[largest is None] += 1
        if largest is None:
            assert example(goal - goal.least, [condition], divisions) is None
        else:
            assert example(goal - largest, [condition], divisions) is not None
            assert example(goal - largest - 1, [condition], divisions) is None
    assert min(answers.values()) > 20


def test_the_files_that_an_export_joins_import_only_earlier_ones_and_share_no_name():
    for at, file in enumerate(exporting.FILES):
        imported = re.findall(r"^from (explorer\S*)", inspect.getsource(file), re.MULTILINE)
        assert set(imported) <= {earlier.__name__ for earlier in exporting.FILES[:at]}
    names = Counter(
        name
        for file in exporting.FILES
        for node in ast.parse(inspect.getsource(file)).body
        for name in ([node.name] if hasattr(node, "name") else map(ast.unparse, getattr(node, "targets", [])))
    )
    assert set(names.values()) == {1}
