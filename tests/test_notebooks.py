import json
import os
import re
import subprocess
import sys

import lessons
import nbformat
import pytest
import torch
from lessons import reported

import explorer

from course import results, run  # isort: skip

each_notebook = pytest.mark.parametrize("number", lessons.ALL_PATHS)
each_timed_notebook = pytest.mark.parametrize("number", lessons.PATHS)
LOCAL_PATH = re.compile(r"(?<![\w.:/<])/(home|Users|root|tmp|opt|usr|var|mnt|work\w*)/|site-packages|[A-Z]:\\\\Users")


def run_py(*arguments, gpu=False):
    environment = os.environ if gpu else os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, run.__file__, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def shown(notebook, kind):
    return [output.data[kind] for output in outputs_of(notebook) if kind in output.get("data", ())]


def check_static(path, number):
    notebook, text = nbformat.read(path, 4), path.read_text(encoding="utf-8")
    nbformat.validate(notebook)
    assert path.stat().st_size < 200_000
    assert "vnd.jupyter.widget" not in text
    assert not LOCAL_PATH.search(re.sub(r'"image/png": ".*"', "", text))
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    assert "error" not in {output.output_type for output in outputs_of(notebook)}
    assert "image/svg" not in text  # JupyterLab hides it in an untrusted notebook
    for cell in notebook.cells:
        if cell.cell_type == "code" and re.search(r"explorer\.(explore|compare)\(.*$|SVG\(", cell.source):
            assert any("image/png" in output.get("data", ()) for output in cell.outputs) or "print(" in cell.source
    assert not re.search("WRONG", " ".join(shown(notebook, "text/html")))
    headings = [line.split(",")[0] for line in shown(notebook, "text/markdown")]
    live = ["#### Measured when this cell was last run"] * ("course.on_gpu(" not in text)
    assert headings == [*live, "#### Recorded for the course"] * len(reported(number))


@pytest.mark.slow
@pytest.mark.browser
@each_timed_notebook  # test_course_gpt.py runs the others
def test_runs_on_a_cpu(number, tmp_path):
    done = run_py("rebuild", number, "--out", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    check_static(tmp_path / lessons.PATHS[number].name, number)


@pytest.mark.slow
@pytest.mark.gpu
@each_timed_notebook
def test_runs_on_a_gpu(number, tmp_path):
    done = run_py("record", number, "--out", tmp_path, gpu=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for name in reported(number):
        assert '"device": "cuda"' in (tmp_path / f"{name}.json").read_text()


@pytest.mark.slow
def test_recording_saves_what_a_notebook_measured(tmp_path):
    done = run_py("record", 7, "--jobs", 2, "--out", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    timings = explorer.Timings.load(tmp_path / "fallback.json")
    assert timings.hardware.device == "cpu"
    assert [row.executor for row in timings.rows] == ["eager", "retry", "remember", "cache"]
    assert json.loads((tmp_path / "07_when_fusion_fails.cells.json").read_text())["cells"] == run.digests(
        lessons.notebook(7)
    )


@pytest.mark.lengthy
def test_a_cpu_does_not_replace_the_recordings():
    before = {path: path.read_bytes() for path in run.RECORDINGS.iterdir()}
    done = run_py("record", 1)
    assert done.returncode == 2
    assert "there is no GPU" in done.stderr
    assert {path: path.read_bytes() for path in run.RECORDINGS.iterdir()} == before


def test_a_lesson_that_times_nothing_is_not_recorded(tmp_path):
    assert [number for number in lessons.ALL_PATHS if not run.digests(lessons.notebook(number))] == [*lessons.DRY_RUNS]
    done = run_py("record", *lessons.DRY_RUNS, "--out", tmp_path)
    assert (done.returncode, done.stdout.count("nothing to record")) == (0, len(lessons.DRY_RUNS))
    assert not list(tmp_path.iterdir())


def test_a_failing_cell_is_reported_and_later_ones_still_run():
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in ("1 / 0", "6 * 7")])
    [error] = run.execute(notebook)
    assert "ZeroDivisionError" in error
    assert shown(notebook, "text/plain") == ["42"]


@pytest.mark.skipif(os.name != "posix", reason="needs Unix sockets")
def test_a_kernel_takes_no_port_that_another_could_want():
    code = "import ipykernel; ipykernel.get_connection_info(unpack=True)['transport']"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    assert run.execute(notebook) == []
    assert shown(notebook, "text/plain") == ["'ipc'"]


def test_each_lesson_is_listed_and_leads_to_the_next():
    assert list(lessons.ALL_PATHS) == list(range(1, 13))
    for number, path in lessons.ALL_PATHS.items():
        assert f"]({path.name})" in (lessons.FOLDER / "README.md").read_text(encoding="utf-8")
        assert number == 1 or f"]({path.name})" in lessons.cells(number - 1, "markdown")[-1]


def test_every_link_works_when_jupyterlab_serves_this_folder_alone():
    texts = [text for number in lessons.ALL_PATHS for text in lessons.cells(number, "markdown")]
    for text in [*texts, (lessons.FOLDER / "README.md").read_text(encoding="utf-8")]:
        for link in re.findall(r"\]\(([^)#]+)", text):
            assert ".." not in link and (lessons.FOLDER / link).exists()


@each_notebook
def test_has_every_part_of_a_lesson(number):
    text = "\n".join(lessons.cells(number, "markdown"))
    assert re.match(rf"# {number}\. .+\n\n\*\*.+\?\*\*", text)
    assert re.search(r"^## Predict$.*^## Try it$.*^## Measure.*^## Exercise$", text, re.MULTILINE | re.DOTALL)
    assert "explorer.explore(" in "\n".join(lessons.cells(number))
    if number in lessons.DRY_RUNS:
        assert re.search(r"recorded_gpt\.(print_peaks|compiled_trace)\(", "\n".join(lessons.cells(number)))
    else:
        assert reported(number)


@each_notebook
def test_reads_well_on_a_static_viewer(number):
    check_static(lessons.ALL_PATHS[number], number)
    assert "UNRELIABLE" not in lessons.ALL_PATHS[number].read_text(encoding="utf-8")


@each_timed_notebook
def test_the_saved_outputs_show_the_current_recordings(number):
    tables = shown(lessons.notebook(number), "text/html")
    for name in reported(number):
        kind = explorer.Sweep if name.endswith("sweep") else explorer.Timings
        recorded = kind.load(results.RECORDINGS / f"{name}.json")
        timings = recorded.points[-1].timings if kind is explorer.Sweep else recorded
        assert any(all(str(row.wall) in table for row in timings.rows) for table in tables), "run `run.py rebuild`"


@each_timed_notebook
def test_the_recordings_were_made_by_these_cells(number):
    made_by = json.loads((run.RECORDINGS / f"{lessons.PATHS[number].stem}.cells.json").read_text())
    assert set(run.digests(lessons.notebook(number))) <= set(made_by["cells"]), f"run `run.py record {number}` on a GPU"
    untagged = set(lessons.cells(number)) - set(lessons.cells(number, tag="experiment"))
    assert not [source for source in untagged if re.search(r"course\.(report|size)\(|\.benchmark\(", source)]


def test_every_recording_is_shown_once():
    names = [name for number in lessons.ALL_PATHS for name in reported(number)]
    assert sorted(names) == sorted(path.stem for path in run.RECORDINGS.glob("*.json") if "." not in path.stem)


def test_live_and_recorded_figures_are_kept_apart(monkeypatch):
    seen = []
    monkeypatch.setattr(results, "display", lambda *things: seen.extend(things))
    live = explorer.capture(torch.sin, torch.ones(8)).partition().benchmark(executor="aten", in_process=True)
    results.report("gelu", live)
    live_heading, first, recorded_heading, second = seen
    assert first is live
    assert "Measured" in live_heading.data and "CPU" in live_heading.data
    assert (second.provenance, second.hardware.device) == ("recorded", "cuda")
    assert "Recorded" in recorded_heading.data and second.hardware.name in recorded_heading.data


def test_a_recorded_table_does_not_speak_of_the_readers_machine():
    recorded = explorer.Timings.load(results.RECORDINGS / "gelu.json")
    assert not re.search(r"\bhere\b|this GPU", repr(recorded))
    assert "Executor nvfuser (when recorded)" in repr(recorded)
    assert f"a copy reached on the {recorded.hardware.name}" in repr(recorded)
