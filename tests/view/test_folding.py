import random
from itertools import pairwise, product

import pytest
import torch
from reference import hazards
from view.programs import Stack, gated, gated_inputs, state_of

import explorer
from explorer import Rules
from explorer.fusers.offered import under_rules
from explorer.gallery.models import MODELS
from explorer.view.graph.compose import MAX_ENDS, compose
from explorer.view.graph.connectors import MAX_EDGES, shorten_edges
from explorer.view.graph.diagram import Box, Diagram, Edge, Node
from explorer.view.graph.folding import LEVELS, MAX_NODES, Folding
from explorer.view.graph.layout import lay_out
from explorer.view.graph.shown import ShownGraph


@pytest.fixture(scope="module")
def stack():
    return explorer.capture(Stack(12), torch.randn(2, 3, 8), backward=True)


def diagram_of(state):
    return state.diagram()[1]


def titles(state, kind):
    return [node.title for node in diagram_of(state).nodes if node.kind == kind]


def test_a_small_graph_opens_with_every_op_in_its_partitions_box():
    diagram = diagram_of(state_of(explorer.capture(gated, *gated_inputs()).partition()))
    boxes = {box.title: [node.title for node in box.children] for box in diagram.boxes}
    assert boxes == {
        "P0 · 2 ops": ["add", "gelu"],
        "P1 · 5 ops": ["split", "silu", "mul", "abs_1", "add_1"],
        "P2 · 2 ops": ["mul_1", "add_2"],
    }
    supports = {node.title: node.support for node in diagram.nodes}
    assert (supports["gelu"], supports["split"], supports["mm"]) == ("nvprims", "nvfuser", "none")


@pytest.mark.parametrize("views", ["free", "trim", "eager"])
def test_cut_edges_are_the_plans_cuts(views):
    plan = explorer.capture(gated, *gated_inputs()).partition(Rules(views=views))
    drawn = {edge.cut: edge.nbytes for edge in diagram_of(state_of(plan)).edges if edge.cut}
    assert drawn == {(cut.producer, cut.consumer): cut.bytes for cut in plan.cuts()}


def test_a_split_op_is_drawn_in_each_of_its_places():
    program = explorer.capture(lambda x, bias: (x + bias).relu(), torch.randn(4, 8), torch.randn(8))
    diagram = diagram_of(state_of(program.partition(Rules(views="trim"))))
    parts = {node.partition: node for node in diagram.nodes if node.ops == ["add"]}
    assert {place: node.detail for place, node in parts.items()} == {None: "broadcast_in_dim", 0: "add"}
    assert any(edge.source is parts[None] and edge.target is parts[0] for edge in diagram.edges)


@pytest.mark.parametrize("graph", ["forward", "backward"])
def test_a_model_opens_with_layers_folded_and_parameters_hidden(stack, graph):
    state = state_of(stack.partition())
    state.act("graph", name=graph)
    assert titles(state, "series") == ["layers.0–11 ×12"]
    assert not any("weight" in title for title in titles(state, "end"))
    state.act("state", show=True)
    assert any("weight" in title for title in titles(state, "end"))


def test_only_neighbouring_layers_fold_together():
    blocks = [module for _ in range(12) for module in (torch.nn.Linear(8, 8), torch.nn.Hardtanh())]
    assert (
        titles(state_of(explorer.capture(torch.nn.Sequential(*blocks), torch.randn(2, 3, 8)).partition()), "series")
        == []
    )


class Table(torch.nn.Module):
    def forward(self, positions):
        return ((positions * 2 + 1).cos() * 3 - 1).sin()


class Positioned(torch.nn.Module):
    """Each layer multiplies by one table, which is so cheap that Inductor computes it again for each."""

    def __init__(self):
        super().__init__()
        self.table = Table()
        self.layers = torch.nn.ModuleList(Layer() for _ in range(6))

    def forward(self, x):
        table = self.table(torch.arange(8.0, device=x.device))
        for layer in self.layers:
            x = layer(x, table)
        return x


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(8, 8, bias=False), torch.nn.Linear(8, 8, bias=False)

    def forward(self, x, table):
        return self.down(self.up(x) * table)


def test_a_kernel_is_drawn_in_the_layer_where_it_runs_whatever_it_recomputes():
    plan = explorer.capture(Positioned(), torch.randn(2, 3, 8), gpu="H100").inductor()
    shown = ShownGraph(plan.grouping, "forward")
    kernels = [group for group in shown.outline.groups.values() if group.kind == "partition"]
    assert all(any(piece.op.name == "cos" for piece in kernel.pieces) for kernel in kernels)
    assert [shown.outline.above(kernel)[0].label for kernel in kernels] == [f"layers.{at}" for at in range(6)]
    for level in range(LEVELS):
        assert not any(edge.points_up for edge in compose(shown, Folding.at_level(shown.outline, level), False).edges)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_no_arrow_runs_up_in_a_transformer_under_inductor(name):
    pytest.importorskip("transformers")
    with torch.device("meta"):
        model, inputs = MODELS[name]("meta", small=True)
    grouping = explorer.capture(model, kwargs=inputs, backward=True, gpu="H100").inductor().grouping
    for graph, level in product(grouping.graphs, range(2)):
        shown = ShownGraph(grouping, graph)
        assert not any(edge.points_up for edge in compose(shown, Folding.at_level(shown.outline, level), False).edges)


def test_revealing_an_op_opens_only_its_layer(stack):
    state = state_of(stack.partition())
    state.act("reveal", ops=["silu_5"], insidePartitions=True)
    assert "silu_5" in titles(state, "op")
    assert titles(state, "series") == ["layers.0–4 ×5", "layers.6–11 ×6"]
    state.act("close", key="module:layers.5")
    assert titles(state, "series") == ["layers.0–11 ×12"]


def test_each_press_of_expand_opens_more_and_closes_nothing(stack):
    state = state_of(stack.partition())
    state.act("reveal", ops=["silu_5"], insidePartitions=True)
    for _ in range(2):
        before = state.folding.keys
        state.act("level", level=1)
        assert state.folding.keys > before and "silu_5" in titles(state, "op")
    state.act("level", level=0)
    assert titles(state, "series") == ["layers.0–11 ×12"]


def test_what_is_open_survives_a_change_of_rules(stack):
    state = state_of(stack.partition())
    state.act("reveal", ops=["silu_5"], insidePartitions=True)
    state.set_grouping(state.explored.grouping(under_rules(Rules(eager=["silu_1", "silu_2"], views="eager"))))
    assert "silu_5" in titles(state, "op")
    assert "silu_4" not in titles(state, "op")


@pytest.mark.parametrize("views", ["free", "trim", "eager"])
@pytest.mark.parametrize("graph", ["forward", "backward"])
def test_every_op_is_in_exactly_as_many_nodes_as_it_has_places(stack, graph, views):
    shown = ShownGraph(stack.partition(Rules(views=views)).grouping, graph)
    for level in range(LEVELS):
        held = [op for node in compose(shown, Folding.at_level(shown.outline, level), False).nodes for op in node.ops]
        assert set(held) == set(shown.ops)
        assert all(held.count(op) <= len(shown.outline.pieces_named(op)) for op in shown.ops)


def test_opening_more_than_fits_closes_what_was_opened_first():
    fn, args = hazards.CASES["long_chain"]("cpu")
    state = state_of(explorer.capture(fn, *args).partition())
    ops = list(state.shown("forward").ops)
    for op in ops[::40]:
        state.act("reveal", ops=[op], insidePartitions=True)
        assert op in titles(state, "op")
        assert state.folding.size() <= MAX_NODES
    assert ops[0] not in titles(state, "op")
    state.act("reveal", ops=ops, insidePartitions=True)
    assert ops[0] in titles(state, "op")
    assert state.folding.size() <= MAX_NODES


def test_many_inputs_of_one_node_are_drawn_as_one():
    fn, args = hazards.CASES["many_inputs"]("cpu")
    nodes = diagram_of(state_of(explorer.capture(fn, *args).partition())).nodes
    assert len(nodes) < 20
    assert any(node.title == "parts[0]" and "more" in node.note + node.detail for node in nodes)


def test_inputs_and_outputs_of_many_nodes_are_bounded_too():
    program = explorer.capture(lambda xs: [x.digamma() for x in xs], [torch.randn(2) for _ in range(40)])
    assert len(titles(state_of(program.partition()), "end")) <= 2 * MAX_ENDS < 80


def test_a_long_edge_becomes_two_stubs_that_name_the_other_end():
    def skip(x):
        first = y = x.exp()
        for _ in range(20):
            y = y.sin()
        return y + first

    diagram = diagram_of(state_of(explorer.capture(skip, torch.randn(4)).partition()))
    assert {node.title: node.far for node in diagram.nodes if node.kind == "connector"} == {
        "to add": "op:add",
        "from exp": "op:exp",
    }


def tangle(seed, size):
    """Nested boxes that feed each other, with labelled edges: what makes Graphviz's default ranking abort."""
    rng = random.Random(seed)
    boxes, nodes = [Box("root", "root")], []
    for number in range(size):
        home = rng.choice(boxes[-3:])
        if rng.random() < 0.25:
            boxes.append(Box(f"box{number}", "module", "box"))
            home.children.append(boxes[-1])
            home = boxes[-1]
        nodes.append(Node(f"node{number}", "op", "op"))
        home.children.append(nodes[-1])
    pairs = dict.fromkeys(tuple(rng.sample(nodes, 2)) for _ in range(size * size // 16))
    diagram = Diagram(boxes[0], [Edge(*pair, label="1 MB") for pair in pairs])
    shorten_edges(diagram)
    return diagram


@pytest.mark.parametrize("seed", range(12))
def test_tangled_scenes_are_laid_out_with_each_item_inside_its_box(seed, capfd):
    diagram = tangle(seed, 24)
    rects = lay_out(diagram).rects
    for box in diagram.boxes:
        outer = rects[box]
        for inner in map(rects.get, box.children):
            assert outer.x <= inner.x <= inner.x + inner.width <= outer.x + outer.width
            assert outer.y <= inner.y <= inner.y + inner.height <= outer.y + outer.height
    assert "Error" not in capfd.readouterr().err


def test_a_loose_node_does_not_stretch_its_box():
    *chain, last, loose = (Node(str(number), "op", "op") for number in range(10))
    box = Box("box", "module", children=[last, loose])
    diagram = Diagram(Box("root", "root", children=[*chain, box]), [Edge(*pair) for pair in pairwise([*chain, last])])
    layout = lay_out(diagram)
    assert layout.rects[box].y > layout.height / 2


def test_a_dense_scene_keeps_a_bounded_number_of_edges():
    diagram = tangle(0, MAX_NODES)
    assert sum("connector" not in edge.classes for edge in diagram.edges) <= MAX_EDGES
    assert len(diagram.nodes) <= 3 * MAX_NODES
