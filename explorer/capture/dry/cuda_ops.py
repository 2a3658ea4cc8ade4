"""The ops that only CUDA runs, and the shapes of what they give. Those that a trace needs too are in `card_ops`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from explorer.torch_internals import private_ops, suggest_memory_format
from explorer.torch_internals.fake_cuda import META, cudnn_memory_format

aten = torch.ops.aten
_RNN_MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")  # in cuDNN's order
_KEPT_FOR_BACKWARD = (1, 1, 5, 6)  # values for each hidden unit and step, by mode
_NORM_LAYOUTS: dict[Any, Callable[[Tensor], torch.memory_format]] = {
    aten.native_batch_norm_backward.default: suggest_memory_format,
    aten.native_layer_norm_backward.default: lambda _: torch.contiguous_format,
}


def cuda_composites() -> dict[Any, Callable[..., Any]]:
    """What CUDA calls in place of each op."""
    kernels: dict[Any, Callable[..., Any]] = {
        aten.dropout.default: _dropout,
        aten.ctc_loss.Tensor: _ctc_loss,
        aten.gru_cell.default: _gru_cell,  # no trace can have it, since it has no meta kernel
    }
    for mode, name in enumerate(_RNN_MODES):
        kernels[getattr(aten, name).input] = functools.partial(_padded_rnn, mode)
        kernels[getattr(aten, name).data] = functools.partial(_packed_rnn, mode)
    return kernels


def _dropout(x: Tensor, p: float, train: bool) -> Any:
    if train and 0 < p < 1 and x.numel():
        return torch.native_dropout(x, p, train)[0]
    return x * 0 if train and p == 1 else x


def _ctc_loss(log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, *rest: Any) -> Any:
    lengths = (each.reshape(-1).tolist() for each in (input_lengths, target_lengths))
    return aten.ctc_loss.IntList(log_probs, targets, *lengths, *rest)


def _gru_cell(x: Tensor, state: Tensor, w_ih: Tensor, w_hh: Tensor, *biases: Tensor | None) -> Any:
    return private_ops.gru_cell(x @ w_ih.t(), state @ w_hh.t(), state, *biases)[0]


def _gru_cell_results(hx: Tensor, **_named: Any) -> Any:
    """The new state, and the five values for each unit that backward reads."""
    return hx.new_empty(hx.shape), hx.new_empty(hx.shape[0], 5 * hx.shape[1])


def _gru_cell_gradients(grad_hy: Tensor, has_bias: bool, **_named: Any) -> Any:
    rows, width = grad_hy.shape
    gates = (grad_hy.new_empty(rows, 3 * width) for _ in range(2))
    biases = (grad_hy.new_empty(3 * width) if has_bias else None for _ in range(2))
    return *gates, grad_hy.new_empty(rows, width), *biases


def _padded_rnn(mode: int, x: Tensor, *settings: Any) -> Any:
    return _rnn(mode, x, [], *settings)


def _packed_rnn(mode: int, x: Tensor, batch_sizes: Tensor, *settings: Any) -> Any:
    return _rnn(mode, x, batch_sizes.tolist(), *settings)


def _rnn(
    mode: int,
    x: Tensor,
    batch_sizes: list[int],
    state: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool = False,
) -> Any:
    states = [state] if isinstance(state, Tensor) else list(state)
    if torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
        x, states, weights = x.to(dtype), [each.to(dtype) for each in states], [each.to(dtype) for each in weights]
    hidden, cell = states[-1].shape[-1], states[1] if len(states) > 1 else None
    projected = states[0].shape[-1] if states[0].shape[-1] != hidden else 0
    per_layer = len(weights) // layers // (1 + bidirectional)
    settings = mode, hidden, projected, layers, batch_first, dropout, train, bidirectional, batch_sizes, None
    return private_ops.cudnn_rnn(x, weights, per_layer, None, states[0], cell, *settings)[: 1 + len(states)]


def _rnn_results(input: Tensor, hx: Tensor, cx: Tensor | None, mode: int, hidden_size: int, **named: Any) -> Any:
    directions, steps = 1 + named["bidirectional"], input.numel() // input.shape[-1]
    output = input.new_empty(*input.shape[:-1], hx.shape[-1] * directions)
    kept = named["train"] * steps * named["num_layers"] * directions * hidden_size * _KEPT_FOR_BACKWARD[mode]
    reserve = input.new_empty(kept * input.itemsize, dtype=torch.uint8)
    return output, torch.empty_like(hx), input.new_empty(0 if cx is None else cx.shape), reserve, input.new_empty(0)


def _rnn_gradients(input: Tensor, weight: Sequence[Tensor], hx: Tensor, cx: Tensor | None, **_named: Any) -> Any:
    inputs = (None if each is None else torch.empty_like(each) for each in (input, hx, cx))
    return *inputs, [torch.empty_like(each) for each in weight]


def _convolution(input: Tensor, weight: Tensor, **named: Any) -> Tensor:
    result = aten.convolution.default(input, weight, *named.values())
    return torch.empty_like(result, memory_format=cudnn_memory_format(input, weight))


def _norm_gradients(op: Any, layout_of: Callable[[Tensor], torch.memory_format], **named: Any) -> Any:
    """The meta kernel lays the input's gradient out like the output's."""
    gradient, *others = op(*named.values())
    if gradient is not None:
        gradient = torch.empty_like(gradient, memory_format=layout_of(named["input"]))
    return gradient, *others


def _convolution_gradients(
    input: Tensor, weight: Tensor, bias_sizes: Sequence[int], output_mask: Sequence[bool], **_named: Any
) -> Any:
    layout = cudnn_memory_format(input, weight)
    gradients = [torch.empty_like(each, memory_format=layout) for each in (input, weight)]
    gradients.append(input.new_empty(bias_sizes or 0))
    return tuple(each if is_wanted else None for each, is_wanted in zip(gradients, output_mask, strict=True))


def _per_channel(input: Tensor, **_named: Any) -> Tensor:
    return input.new_empty(input.shape[1], dtype=torch.promote_types(input.dtype, torch.float32))


def _statistics(**named: Any) -> Any:
    return _per_channel(**named), _per_channel(**named)


def _dense(self: Tensor, dtype: torch.dtype | None = None, **_named: Any) -> Tensor:
    return torch.empty(self.shape, dtype=dtype or self.dtype, device=META)


def _like_input(input: Tensor, **_named: Any) -> Tensor:
    return torch.empty_like(input)


def _reduced_gradients(input: Tensor, weight: Tensor | None, input_g: bool, **named: Any) -> Any:
    sums = _statistics(input=input) if input_g else (None, None)
    wanted = named["weight_g"], named["bias_g"]
    return *sums, *(torch.empty_like(weight) if each and weight is not None else None for each in wanted)


# Each takes its op's arguments by name.
RESULTS: dict[Any, Callable[..., Any]] = {
    private_ops.cudnn_rnn.default: _rnn_results,
    private_ops.cudnn_rnn_backward.default: _rnn_gradients,
    private_ops.gru_cell.default: _gru_cell_results,
    private_ops.gru_cell_backward.default: _gru_cell_gradients,
    aten.convolution_backward.default: _convolution_gradients,
    aten.convolution.default: _convolution,
    **{op: functools.partial(_norm_gradients, op, layout_of) for op, layout_of in _NORM_LAYOUTS.items()},
    aten.sparse_mask.default: lambda self, mask: mask.clone(),
    private_ops.to_dense.default: _dense,
    # SyncBatchNorm's
    aten.batch_norm_stats.default: _statistics,
    aten.batch_norm_gather_stats_with_counts.default: _statistics,
    aten.batch_norm_elemt.default: _like_input,
    aten.batch_norm_backward_reduce.default: _reduced_gradients,
    aten.batch_norm_backward_elemt.default: _like_input,
}
