"""What a reader sees after changing a notebook's code, or after opening it again."""

import base64
import json
import re

import lessons
import nbformat
import pytest
import torch
from test_course_exercises import ROTARY

import explorer

from course import history, picture, results, run  # isort: skip

DIGESTS = [json.loads(path.read_text())["cells"] for path in results.RECORDINGS.glob("*.cells.json")]
each_recorded_notebook = pytest.mark.parametrize("number", list(filter(lessons.reported, lessons.PATHS)))


def cell_with(number, text):
    [cell] = [source for source in lessons.cells(number) if text in source]
    return cell


def departure(*cells):
    return history.departure(["", *cells], DIGESTS)  # IPython numbers cells from 1


def departure_after(number, name, *typed):
    """The whole notebook is run, then these cells, and then again the one that reports `name`."""
    return departure(*lessons.cells(number), *typed, cell_with(number, f'report("{name}"'))


@each_recorded_notebook
def test_an_unchanged_notebook_keeps_its_recordings_however_often_it_runs(number):
    cells = lessons.cells(number)
    for name in lessons.reported(number):
        so_far = cells[: cells.index(cell_with(number, f'report("{name}"')) + 1]
        assert departure(*so_far) is None
        assert departure(*cells, *so_far) is None


@each_recorded_notebook
def test_every_recording_goes_if_its_cell_or_the_setup_is_edited(number):
    setup, *cells = lessons.cells(number)
    for name in lessons.reported(number):
        *before, reporting = cells[: cells.index(cell_with(number, f'report("{name}"')) + 1]
        assert departure(setup, *before, f"{reporting}\nedited = True") == "this cell has been edited"
        change = departure(f"{setup}\nedited = True", *before, reporting)
        assert change is None if name == "batch_norm" else "ran as [1]" in change  # that one makes its own inputs


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("rotary = real_rotary", "rotary"),
        ("def rotary(x, cos, sin): return x", "rotary"),
        ("from mine import rotary", "rotary"),
        ("%%time\nrotary = real_rotary", "rotary"),
        ("%matplotlib inline\nwidth = 256", "width"),
        ("Layer.forward = lambda self, x, cos, sin: x", "Layer"),
        ("for i in 0, 1:\n    model.layers[i].attend = None", "model"),
        ("model.half()", "model"),
        ("tokens.zero_()", "tokens"),
    ],
)
def test_a_change_in_another_cell_counts_however_indirect(typed, name):
    ran_as = len(lessons.cells(8)) + 1
    assert f"`{name}`, from the new or edited cell that ran as [{ran_as}]" in departure_after(8, "decoder_fixed", typed)


@pytest.mark.parametrize(
    "typed",
    [
        "explorer.explore(model, *inputs)",
        "import torch.profiler\nfrom torch import nn",
        "x = [width for width in range(3)]",
        "def mine(model):\n    model.head = None\n    rotary = 1",
        "model.state_dict()",
        "better_plan = None",
        "rotary = (",
        "rotary?",
    ],
)
def test_looking_around_changes_nothing(typed):
    assert departure_after(8, "decoder_fixed", typed) is None


def test_comments_are_not_code():
    setup, capturing, reporting = lessons.cells(1, tag="experiment")
    assert departure(setup, capturing, reporting, f"# mine\n{setup}", capturing, f"{reporting}  # again\n") is None


def test_a_plan_is_of_the_code_that_it_was_captured_from():
    setup, capturing, reporting = lessons.cells(1, tag="experiment")
    edited = setup.replace("torch.tanh", "torch.sigmoid")
    assert departure(setup, capturing, "x = x[:1]", reporting) is None
    assert "`gelu`" in departure(edited, capturing, setup, reporting)
    assert departure(edited, capturing, setup, capturing, reporting) is None


def test_a_recording_without_tf32_does_not_stand_under_tf32():
    assert departure_after(10, "step") is None
    assert 'now `"high"`' in departure_after(10, "step", 'torch.set_float32_matmul_precision("high")')


def printed(cell):
    return "\n".join(output.get("text") or output.data.get("text/markdown", "") for output in cell.outputs)


def executed(*sources):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    assert run.execute(notebook) == []
    return notebook.cells


@pytest.mark.slow
def test_a_kernel_leaves_out_the_recording_of_changed_code_and_shows_it_when_asked():
    setup, reporting = lessons.cells(10)[0], cell_with(10, 'report("step",')
    no_gpu, change = "import course; course.device = 'cpu'", "before = program.partition(explorer.Rules(ops='nvprims'))"
    *_, original, _, changed, asked = executed(no_gpu, setup, reporting, change, reporting, 'course.recording("step")')
    assert "Recorded for the course" in printed(original)
    [notice] = changed.outputs
    assert "left out" in notice.data["text/markdown"] and "`before`" in notice.data["text/markdown"]
    assert "original code" in printed(asked) and asked.outputs[1].data == original.outputs[1].data


@pytest.mark.lengthy
def test_the_readers_rotary_goes_into_the_model_and_out_again():
    # Without a compiler the cells take seconds, and show the same things.
    unfused = (
        "import functools; from explorer.plan import Plan\n"
        "Plan.benchmark = functools.partialmethod(Plan.benchmark, executor='aten', in_process=True)"
    )
    fixing, next_cut, trying = (cell_with(8, text) for text in ('"decoder_fixed"', "other_cuts", "course.measure("))
    setup = [lessons.cells(8)[0], cell_with(8, "explorer.explore("), unfused]
    *_, tried, again, complex_cut, _, swapped, real_cut = executed(
        *setup, fixing, next_cut, ROTARY, trying, fixing, next_cut, "rotary = real_rotary", fixing, next_cut
    )
    assert "Measured" in printed(tried) and "Recorded" not in printed(tried)
    assert "expect less traffic, and yet a little more time" in lessons.cells(8, "markdown")[-2]
    times = re.search(r"kernel time ([\d.]+) ms → ([\d.]+) ms.*\(−\d+ MB\)", printed(tried))
    assert 1 < float(times[2]) / float(times[1]) < 1.1
    assert "Recorded" in printed(again) and "view_as_complex" in printed(complex_cut)
    assert "Recorded" not in printed(swapped) and "left out" in printed(swapped)
    assert "→" in printed(real_cut) and "complex" not in printed(real_cut)


def test_a_still_picture_is_one_that_an_untrusted_notebook_shows():
    assert not [source for number in lessons.PATHS for source in lessons.cells(number) if "SVG(" in source]
    names = lessons.definitions(6)
    x = torch.ones(4, 8, requires_grad=True)
    plan = explorer.capture(names["sliced"], x, backward=True).partition()
    [encoded] = run.SVG_IN_HTML.findall(picture(plan, graph="backward").data)
    assert "slice_backward" in base64.b64decode(encoded).decode()
