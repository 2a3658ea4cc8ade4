"""A repeated layer is worked out once, and the graphs are those that torch's own tracing and splitting give."""

import contextlib
import math
import random
import subprocess
import sys
from unittest import mock

import networkx
import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.fx.experimental import proxy_tensor

import explorer
from explorer.capture.tracing import aot
from explorer.fusers.nvfuser import merging
from explorer.primitives import support
from explorer.torch_internals.mode_shortcuts import Shortcuts
from explorer.torch_internals.split_shortcuts import split_shortcuts


class Alike(nn.Module):
    """Its layers make calls that differ only in a number's type, an offset, a constant or an earlier write."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x, counts):
        for at, layer in enumerate(self.layers):
            y = F.dropout(layer(x)).clone()
            rows = y[at : at + 1]
            if at:
                y.mul_(2)
            left, right = (y + rows).chunk(2, -1)
            turned = torch.cat([right, left], -1).sin()
            turned.t_()
            x = turned * (counts * (1, 1.0, True)[at]) + torch.tensor(2.0) * at + y.t().reshape(2, 8).view(4, 4)
        return x.cumprod(0), x[0]


def described(program):
    """Each node of each graph, with its values' layouts and which of them share memory."""
    storages, lines = {}, []
    for graph in program.explored.step.graphs.values():
        for each in (graph, graph.eager):
            for node in each.nodes:
                values = [v for v in torch.utils._pytree.tree_leaves(node.meta.get("val")) if torch.is_tensor(v)]
                layouts = [(v.shape, v.stride(), v.storage_offset(), v.dtype, v.device) for v in values]
                shared = [storages.setdefault(v.untyped_storage()._cdata, len(storages)) for v in values]
                lines.append((node.format_node(), layouts, shared, each.origins.get(node.name)))
            lines.append((str(each.saved), each.forward_ops))
    return lines


@pytest.mark.parametrize("gpu", [None, "H100"])
def test_the_graphs_are_those_of_torchs_own_way(gpu, monkeypatch):
    inputs = Alike(), torch.ones(4, 4), torch.arange(4)
    quick = explorer.capture(*inputs, backward=True, gpu=gpu)
    monkeypatch.setattr(Shortcuts, "add_to_active_modes", lambda _: None)
    monkeypatch.setattr(aot, "split_shortcuts", contextlib.nullcontext)
    monkeypatch.setattr(aot, "inductor_left_unloaded", contextlib.nullcontext)
    monkeypatch.setattr(aot, "no_python_written", contextlib.nullcontext)
    assert described(quick) == described(explorer.capture(*inputs, backward=True, gpu=gpu))


def test_a_capture_with_backward_merges_repeated_ops_and_does_not_load_inductor():
    code = """if True:
        import sys, torch, explorer
        program = explorer.capture(lambda x: x.exp() * x.exp(), torch.ones(3, requires_grad=True), backward=True)
        print(*(op.name for op in program.explored.step.graphs["forward"].ops))
        print("torch._inductor.lowering" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).splitlines() == ["exp mul", "False"]


def stack(layers, width):
    return nn.Sequential(*(each for _ in range(layers) for each in (nn.Linear(width, width), nn.Tanh())))


def calls_of(owner, name, work):
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as spy:
        work()
    return spy.call_count


def test_torch_traces_only_the_first_of_repeated_layers():
    def traced(layers):
        model, x = stack(layers, 8), torch.ones(2, 8)
        return calls_of(proxy_tensor, "proxy_call", lambda: explorer.capture(model, x, backward=True))

    assert 0 < traced(3) == traced(6)


def test_a_graph_is_written_as_python_only_when_it_is_asked_for():
    programs = []

    def capture():
        programs.append(explorer.capture(stack(1, 8), torch.ones(2, 8), backward=True))

    assert calls_of(fx.Graph, "python_code", capture) == 0
    assert "tanh_backward" in programs[0].explored.step.graphs["backward"].module.code


def test_a_call_is_judged_once_unless_a_setting_could_change_its_verdict():
    def judged(**settings):
        x = torch.ones(3, 37)
        return calls_of(support, "_try_decomposing", lambda: explorer.capture(lambda x: x.sin().sin(), x, **settings))

    support._known_verdicts.cache_clear()
    assert [judged(), judged(), judged(gpu="H100")] == [1, 0, 1]
    with torch.autocast("cpu"):
        assert judged() == 1


def test_the_minimum_cut_is_networkxs_own():
    rng, compared = random.Random(0), 0
    for _ in range(100):
        network = networkx.gnm_random_graph(10, 22, seed=rng, directed=True)
        for edge in network.edges.values():
            edge["capacity"] = rng.choice([0, 1, 2, 2, 3, math.inf, math.inf])
        try:
            expected = networkx.minimum_cut(network, 0, 9)
        except networkx.NetworkXUnbounded:
            with split_shortcuts(), pytest.raises(networkx.NetworkXUnbounded):
                networkx.minimum_cut(network, 0, 9)
        else:
            with split_shortcuts():
                assert networkx.minimum_cut(network, 0, 9) == expected
            compared += 1
    assert 50 < compared < 100


def test_the_search_for_cycles_grows_with_a_sequence_and_no_faster(monkeypatch):
    def recurrent(inputs, weight):
        state = torch.zeros_like(inputs[0])
        for position in inputs:
            gate, candidate = (torch.cat([position, state], -1) @ weight).chunk(2, -1)
            state = torch.lerp(state, candidate.tanh(), gate.sigmoid())
        return state

    def steps(positions):
        program = explorer.capture(recurrent, torch.ones(positions, 2, 4), torch.ones(8, 8))
        return calls_of(merging.Trail, "__new__", program.partition)

    monkeypatch.setattr(merging, "_LONG_SEARCH", 4)
    assert 0 < steps(32) < 2.5 * steps(16)
