"""Eager is priced by the kernels that it runs, where a trace has others."""

import pytest
import torch
import torch.nn.functional as F

import explorer


def predicted(fn, *shape, backward=True):
    x = torch.empty(shape, device="meta", requires_grad=True)
    return explorer.capture(fn, x, backward=backward, gpu="H100").partition().predict()


@pytest.mark.parametrize(
    ("fn", "most"),
    [
        (lambda x: x.cumprod(-1), 10),
        (lambda x: x.prod(1), 9),
        (lambda x: x.prod(), 8),
        (lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"), 3),
        (lambda x: F.interpolate(x, size=(9, 9), mode="bicubic"), 3),
    ],
)
def test_a_long_traced_formula_is_a_few_kernels(fn, most):
    assert 2 <= predicted(fn, 2, 4, 16, 16).eager_launches <= most


def test_a_gathers_gradient_costs_its_zeros():
    def gather(x):
        return x.gather(1, x.new_zeros(4096, 1, dtype=torch.long))

    gradient = predicted(gather, 4096, 32768).eager - predicted(gather, 4096, 32768, backward=False).eager
    zeros = predicted(torch.zeros_like, 4096, 32768, backward=False).eager
    assert zeros < gradient < 1.3 * zeros


def test_writing_a_few_rows_does_not_copy_the_rest():
    def write(x):
        y = x * 2
        for row in range(4):
            y[row] = x[row]
        y[x.new_zeros(2, dtype=torch.long), 0] = 1
        return y

    written, plain = (predicted(fn, 8192, 32768, backward=False) for fn in (write, lambda x: x * 2))
    assert plain.eager < written.eager < 1.2 * plain.eager
