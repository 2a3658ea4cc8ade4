import contextlib
import subprocess
import sys
import threading
import time
from dataclasses import replace

import pytest
from measure import samples
from measure.samples import row, timings

from explorer.capture.call import Call
from explorer.gallery import WORKLOADS
from explorer.gallery.models import HELD_OUT
from explorer.measure.files_held import files_held
from explorer.results.values import NOISY_NOTE, Hardware
from explorer.suite import __main__ as suite
from explorer.suite.bars import outcomes
from explorer.suite.cases import ALL_MODELS, Case, cases_for
from explorer.suite.plot import plot_suite
from explorer.suite.report import PARTS, Entry, Report
from explorer.suite.tables import section_table
from explorer.suite.turns import Turns


def entry(part, name, backward, ours, **fields):
    """torch.compile takes 100 µs."""
    found = timings(row("ours", ours, **fields), row("torch.compile", 100, "torch.compile", compile_seconds=40.0))
    return Entry(part, name, backward, "bfloat16", "full size", 1, found)


def whole(part, ours):
    return Report(tuple(entry(part, name, backward, ours) for name in WORKLOADS for backward in (False, True)))


def verdicts(report, part):
    return [outcome.verdict for outcome in outcomes(report) if outcome.bar.part == part]


@pytest.mark.parametrize("name", ["vit", "llama_decode"])
def test_a_models_weights_are_checked_on_each_call_as_a_users_are(name):
    """Nothing looks into the package's own classes, apart from the gallery's."""
    subject = Case(("models",), name, name != "llama_decode", None, 2)._subject("meta")
    watched = Call(subject.fn, subject.args, subject.kwargs).tensors
    assert set(map(id, watched)) >= set(map(id, subject.fn.parameters()))


def test_a_bar_needs_its_mean_and_its_worst_row():
    assert verdicts(whole("tuned", 80), "tuned") == ["met"]
    assert verdicts(whole("tuned", 90), "tuned") == ["MISSED"]
    assert verdicts(whole("tuned", 50).updated([entry("tuned", "rotary", True, 120)]), "tuned") == ["MISSED"]
    assert verdicts(whole("tuned", 80), "workloads") == ["not measured"]


def test_no_bar_is_met_by_leaving_rows_out():
    fast = whole("workloads", 50)
    assert verdicts(Report(fast.entries[:3]), "workloads") == ["met on 3 of 32 rows"]
    spoilt = {
        "WRONG": entry("workloads", "rotary", False, 50, agreement=samples.WRONG),
        "FALLBACK": entry("workloads", "rotary", False, 50, partitions=(samples.FALLBACK,)),
        "FAILED": Entry("workloads", "rotary", False, "bfloat16", "full size", 1, failure="Boom"),
    }
    for fault, bad in spoilt.items():
        assert verdicts(fast.updated([bad]), "workloads") == [f"MISSED: rotary {fault}"]


@pytest.mark.parametrize("ours", [50, 200, 2000], ids=["ahead", "behind torch.compile", "behind eager"])
def test_each_figure_in_the_plot_stands_at_the_end_of_its_own_bar(ours):
    (axes,) = plot_suite(Report((entry("workloads", "rotary", False, ours),))).axes
    ends = [(bar.get_width(), bar.get_center()[1]) for bar in axes.patches]
    assert len(ends) == 2
    assert [text.xy for text in axes.texts] == [pytest.approx(end) for end in ends]
    assert [float(text.get_text()[:-1]) for text in axes.texts] == pytest.approx([x for x, _ in ends], rel=0.03)


def test_a_fault_takes_the_place_of_our_figure_in_the_plot():
    wrong = entry("workloads", "bias_gelu", False, 50, agreement=samples.WRONG)
    failed = Entry("workloads", "rotary", False, "bfloat16", "full size", 1, failure="Boom")
    (axes,) = plot_suite(Report((wrong, failed))).axes
    assert [text.get_text() for text in axes.texts] == ["WRONG", "6.00×", "FAILED"]


def test_noise_in_wall_time_is_laid_on_the_rows_that_show_it():
    def table(part):
        calm, noisy = (entry(part, name, True, 50) for name in ("calm", "noisy"))
        return section_table([calm, replace(noisy, timings=replace(noisy.timings, notes=(NOISY_NOTE,)))]).markdown()

    assert f"{NOISY_NOTE} (noisy)" in table("models")
    assert "UNRELIABLE" not in table("workloads")


def test_a_cpu_is_not_held_to_the_bars():
    first = whole("workloads", 50).entries[0]
    on_cpu = replace(first, timings=replace(first.timings, hardware=Hardware("cpu", "x86")))
    assert verdicts(Report((on_cpu,)), "workloads") == ["not judged: CPU wall time"]


def test_the_first_step_includes_capture():
    def report(capture):
        return Report(
            tuple(
                replace(entry("models", name, True, 50, compile_seconds=12.0), capture_seconds=capture)
                for name in ALL_MODELS
            )
        )

    assert verdicts(report(7.0), "models") == ["met", "met", "met", "not measured", "met"]
    assert verdicts(report(9.0), "models")[-1] == "MISSED"


def test_held_out_models_are_judged_apart():
    report = Report(tuple(entry("models", name, True, 105 if name in HELD_OUT else 50) for name in ALL_MODELS))
    assert verdicts(report, "models")[:2] == ["met", "MISSED"]


def test_the_whole_suite_has_every_row():
    cases = cases_for(list(PARTS), suite.NAMES, (False, True), None, 1)
    rows = {part: sum(part in case.parts for case in cases) for part in PARTS}
    assert rows == {"models": 14, "graphed": 14, "unfused": 64, "fallback": 64} | dict.fromkeys(
        ["workloads", "tuned", "tiny", "cuda_graph"], 32
    )


def test_runs_combine_into_one_report(tmp_path):
    files = [str(whole(part, 80).save(tmp_path / f"{part}.json")) for part in ("workloads", "tuned")]
    assert suite.main(["--combine", *files, "--out", str(tmp_path / "all")]) == 0
    assert len(Report.load(tmp_path / "all/suite.json").entries) == 64
    assert (tmp_path / "all/suite.md").read_text(encoding="utf-8").count("| met |") == 2
    assert (tmp_path / "all/suite.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--names rotery", "'rotary'"),
        ("--scale 0", "--scale"),
        ("--jobs 0", "--jobs"),
        ("--parts tiny --names bert", "nothing"),
    ],
)
def test_a_bad_selection_is_explained(tmp_path, capsys, arguments, cause):
    assert suite.main([*arguments.split(), "--out", str(tmp_path / "out")]) == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_nobody_compiles_while_another_is_timed(tmp_path):
    turns, inside, seen = Turns(tmp_path), [], []

    def work():
        for kind in ("together", "alone") * 3:
            with getattr(turns, kind)():
                inside.append(kind)
                time.sleep(0.005)
                seen.append(list(inside))
                inside.remove(kind)

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(seen) == 18 and all(kinds == ["alone"] for kinds in seen if "alone" in kinds)


def is_locked(path, against="LOCK_EX"):
    fcntl = pytest.importorskip("fcntl")
    with path.open() as file:
        try:
            fcntl.flock(file, getattr(fcntl, against) | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_a_turn_that_is_taken_during_a_benchmark_locks_others_out(tmp_path):
    with contextlib.ExitStack() as turn:
        with files_held():
            turn.enter_context(Turns(tmp_path).alone())
        assert is_locked(tmp_path / "gpu", against="LOCK_SH")


@pytest.mark.parametrize("kind", ["together", "alone"])
def test_a_turn_that_ends_during_a_benchmark_lets_others_in(kind, tmp_path):
    with contextlib.ExitStack() as turn:
        turn.enter_context(getattr(Turns(tmp_path), kind)())
        with files_held():
            assert is_locked(tmp_path / "gpu")
            turn.close()
            assert not is_locked(tmp_path / "gpu") and not is_locked(tmp_path / "queue")


def test_a_turn_that_fails_during_a_benchmark_lets_others_in(tmp_path):
    with contextlib.ExitStack() as benchmark:
        with pytest.raises(MemoryError), Turns(tmp_path).together():
            benchmark.enter_context(files_held())
            raise MemoryError
        assert not is_locked(tmp_path / "gpu")


@pytest.mark.lengthy
def test_two_jobs_give_every_row(tmp_path):
    arguments = "--device cpu --executor aten --no-torch-compile --scale 512 --mode forward --parts workloads --jobs 2"
    command = [sys.executable, "-m", "explorer.suite", *arguments.split(), "--names", "bias_gelu", "rotary"]
    subprocess.run([*command, "--out", tmp_path], check=True, timeout=300)
    assert {entry.name for entry in Report.load(tmp_path / "suite.json").entries} == {"bias_gelu", "rotary"}


@pytest.mark.lengthy
def test_a_run_on_the_cpu_survives_a_failing_row(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    broken = Case(("tiny",), "missing", False, None, 512)
    monkeypatch.setattr(suite, "cases_for", lambda *selection: [broken, *cases_for(*selection)])
    arguments = "--device cpu --executor aten --no-torch-compile --scale 512 --dtype float32 --mode backward"
    selection = ["--names", "Bias_GELU", "--parts", "workloads,unfused", "fallback"]
    assert suite.main([*arguments.split(), *selection, "--out", str(tmp_path)]) == 1
    found = {entry.part: entry for entry in Report.load(tmp_path / "suite.json").entries}
    assert {part: entry.fault for part, entry in found.items()} == {
        "tiny": "FAILED",
        "workloads": None,
        "unfused": None,
        "fallback": None,
    }
    statuses = {
        part: [p.status for p in entry.timings.fused.partitions] for part, entry in found.items() if entry.timings
    }
    assert statuses == {"workloads": ["fused"] * 2, "unfused": [], "fallback": ["fallback"] * 2}
    assert found["workloads"].timings.inputs == "f32[32, 4096], f32[4096]"
