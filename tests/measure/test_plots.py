from dataclasses import replace
from itertools import pairwise

import pytest
from matplotlib.text import Text
from measure import samples
from measure.samples import row, timings

from explorer import ExplorerError, Sweep
from explorer.results.sweep import SweepPoint
from explorer.results.timings import PLOTS
from explorer.results.values import Hardware

NAME = r"$\nosuch{$ <b>"


def texts(figure):
    assert figure._repr_png_().startswith(b"\x89PNG")
    return "\n".join(text.get_text() for text in figure.findobj(Text))


@pytest.mark.parametrize("kind", PLOTS)
def test_every_plot_says_where_it_is_from_and_keeps_names_as_text(kind):
    shown = texts(samples.troubled(program=NAME, provenance="recorded").plot(kind, dark=kind == "ranking"))
    assert "nvfuser executor · Made-up GPU · recorded 2026-01-02" in shown
    assert NAME in shown and "FALLBACK" in shown
    assert kind == "partitions" or "WRONG RESULT" in shown


def test_bars_are_the_medians():
    found = samples.troubled()
    wall, kernel = found.plot().axes
    assert [bar.get_width() for bar in wall.patches] == [r.wall.median for r in found.rows]
    assert [bar.get_width() for bar in kernel.patches] == [r.kernel.median for r in found.rows]


def test_a_cpu_has_no_kernel_panel_or_timeline():
    bare = {"kernel": None, "kernel_count": None, "timeline": (), "partitions": ()}
    found = timings(row("aten", 9, **bare), eager=row("eager", 9, "eager", **bare), hardware=Hardware("cpu", "x86"))
    assert len(found.plot().axes) == 1
    assert "CPU timings" in texts(found.plot(" Timeline"))
    assert "no partitions" in texts(found.plot("partitions"))
    with pytest.raises(ExplorerError, match="timeline"):
        found.plot("timelines")


def test_many_partitions_are_bounded():
    many = tuple(replace(samples.FUSED, id=number) for number in range(400))
    assert "Not drawn: 385 more" in texts(timings(row("a", 9, partitions=many)).plot("partitions"))


def test_a_sweep_is_on_log_axes_and_names_the_regimes():
    figure = samples.sweep().plot()
    assert (figure.axes[0].get_xscale(), figure.axes[0].get_yscale()) == ("log", "log")
    assert all(words in texts(figure) for words in ("launch-bound", "bandwidth-bound", "about 400", "bands: "))
    assert "do not show both" in texts(samples.sweep([8]).plot())


def test_a_merged_row_is_labelled_against_its_own_eager():
    both = timings(row("a", 100)).merged(timings(row("b", 200), eager=row("eager", 1200, "eager")))
    shown = texts(both.plot())
    assert "5.17× vs 620 µs" in shown and "6.00× vs 600 µs" in shown and "5.55×\n" in shown


@pytest.mark.parametrize(
    "fields",
    [
        {"executor": "aten"},
        {"partitions": (samples.FALLBACK,), "grouping": "g"},
        {"partitions": (replace(samples.FUSED, status="eager", tuning="eager is faster"),), "grouping": "g"},
        {"partitions": (samples.FUSED, samples.FALLBACK)},  # an older file, which charged both as fused
    ],
)
def test_a_row_that_fused_nothing_has_no_prediction(fields):
    found = timings(row("a", 100, **fields))
    assert found.predicted_speedup() is None
    assert "predicted" not in texts(found.plot()) and "200 MB (" not in repr(found)


def test_results_say_whether_the_bridge_was_used():
    used, unused = row("a", 100, bridge="bridge used"), row("b", 100, bridge="bridge not used: it is off")
    assert timings(used).origin.endswith("2026-01-02 · bridge used")
    both = timings(used, unused)
    for shown in (repr(both), texts(both.plot())):
        assert "bridge used (a) · bridge not used: it is off (b)" in shown
    assert "bridge not used" not in repr(both.partition_table(both["a"]))


@pytest.mark.parametrize("kind", ["timings", "ranking", "timeline"])
@pytest.mark.parametrize("ops", [1, 40])
def test_names_are_whole_and_do_not_touch(kind, ops):
    setting = f"nvfuser: ops=nvprims, single_op, views=eager, eager={' + '.join(f'mul_{n}' for n in range(ops))}"
    found = timings(*(row(setting + end, 100) for end in ("", ", fast_math", ", fast_math, tune")))
    figure = found.plot(kind)
    figure.draw_without_rendering()
    labels = figure.axes[0].get_yticklabels()
    shown = [" ".join(label.get_text().split()) for label in labels]
    assert all(any(text.endswith(each.name) for text in shown) for each in found.rows)
    boxes = [label.get_window_extent() for label in labels]
    assert all(box.x0 >= 0 for box in boxes) and not any(a.overlaps(b) for a, b in pairwise(boxes))


def test_a_sweeps_legend_has_the_whole_name():
    fused = row("nvfuser: ops=nvprims, single_op, views=eager, fast_math, tune", 9)
    assert fused.name in " ".join(texts(Sweep((SweepPoint(8, timings(fused)),)).plot()).split())
