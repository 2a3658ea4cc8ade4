import json
from dataclasses import replace

import pytest
from measure import samples
from measure.samples import row, stat, timings

from explorer import ExplorerError, Sweep, Timings
from explorer.results.sweep import SweepPoint
from explorer.results.values import NOISY_NOTE, Hardware, Stat, noise_notes


def test_a_stat_is_the_median_and_quartiles():
    assert Stat.of([100, 1, 2, 3, 4]) == Stat(3, 2, 4, 5)
    assert Stat.of([7]) == Stat(7, 7, 7, 1)


def test_a_wide_spread_is_called_unreliable():
    assert noise_notes([stat(9), stat(9, noise=0.2)]) == []
    assert "UNRELIABLE" in noise_notes([stat(9), stat(9, noise=0.3)])[0]


def test_speedups_and_floor():
    found = timings()
    assert found.speedup() == pytest.approx(620 / 145)
    assert found.speedup(clock="kernel") == pytest.approx(4.8)
    assert found.predicted_speedup() == 5
    assert found.floor_seconds == pytest.approx(100e-6)
    assert found[" NVFUSER: default rules"] is found[1] is found.fused


def test_our_plan_run_by_inductor_is_not_taken_for_inductors_plan():
    found = timings(row("inductor: default rules", 9), row("torch.compile", 8, "torch.compile"))
    for at, name in enumerate(["eager", "our plan via inductor: default rules", "Inductor's plan via torch.compile"]):
        assert f"\n{name}  " in repr(found)
        assert found[name] is found[found[at].label] is found[at]


def test_noise_is_a_tie_and_a_wrong_row_has_no_place():
    places = [(place, found.label) for place, found in samples.troubled().ranking()]
    assert [place for place, _ in places] == [1, 1, 3, 4, None]
    assert places[-1][1] == "nvfuser: views=trim, fast_math"


def test_ties_do_not_chain():
    rows = [row(str(time), time, wall=stat(time)) for time in (100, 103, 106)]
    assert [place for place, _ in timings(*rows).ranking()] == [1, 1, 3, 4]


def test_merging_keeps_one_row_for_each_setting():
    first = timings(row("a", 100), row("torch.compile", 90, "torch.compile"))
    merged = first.merged(timings(row("b", 200))).merged(timings(row("a", 300), eager=row("eager", 700, "eager")))
    assert [(r.label, round(r.kernel.median * 1e6)) for r in merged.rows] == [
        ("eager", 700),
        ("b", 200),
        ("a", 300),
        ("torch.compile", 90),
    ]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"fingerprint": "g"}, "different programs"),
        ({"backward": True}, "different programs"),
        ({"hardware": Hardware("cuda", "Another GPU", samples.CARD.versions)}, "different hardware"),
        ({"hardware": replace(samples.CARD, versions={"torch": "3"})}, "different hardware"),
    ],
)
def test_merging_refuses_what_has_no_common_baseline(change, cause):
    with pytest.raises(ExplorerError, match=cause):
        timings().merged(timings(**change))


def test_recorded_rows_stay_marked_beside_measured_ones():
    merged = timings().merged(timings(provenance="recorded"))
    assert merged.provenance == "measured and recorded"
    assert [("recorded" in r.label) for r in merged.rows] == [False, True, False, True]


def test_a_loaded_result_is_the_same_but_recorded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = samples.troubled().save(" ~/t.json ")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Timings.load(path) == samples.troubled(provenance="recorded")
    assert "recorded 2026-01-02" in repr(Timings.load(path))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data.update(format=2), "newer"),
        (lambda data: data.pop("format"), "not written by"),
        (lambda data: data.update(kind="Sweep"), "holds a Sweep"),
        (lambda data: data.pop("hardware"), "hardware is missing"),
        (lambda data: data.update(rows=[]), "damaged"),
        (lambda data: data["rows"][1].update(kind="other"), r"rows\[1\].kind"),
        (lambda data: data["rows"][1]["wall"].update(median="1"), "wall.median"),
        (lambda data: data["rows"][1]["wall"].update(median=float("nan")), "wall.median"),
        (lambda data: data["rows"][1]["wall"].update(median=5), "quartiles"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, damage, cause):
    data = timings().to_dict()
    damage(data)
    (tmp_path / "t.json").write_text(json.dumps(data))
    with pytest.raises(ExplorerError, match=cause):
        Timings.load(tmp_path / "t.json")


@pytest.mark.parametrize("content", [b"", b'{"format": 1, "ro', b"\x80\x04\xff", b"[]", b"[" * 100_000, None])
def test_what_is_not_a_result_is_refused(tmp_path, content):
    if content is not None:
        (tmp_path / "t.json").write_bytes(content)
    with pytest.raises(ExplorerError, match=r"t\.json"):
        Timings.load(tmp_path / "t.json")


def test_trouble_is_printed_loudly():
    for text in (repr(samples.troubled()), samples.troubled()._repr_html_()):
        assert "WRONG RESULT from our plan via nvfuser: views=trim" in text
        assert "backward P1 ran eagerly. Boom" in text
        assert "nvfuser executor · Made-up GPU · measured" in text


def test_names_stay_text_in_html():
    assert "<script>" not in timings(row("<script>", 1), program="<script>")._repr_html_()


def test_a_table_that_speaks_of_the_bridge_says_what_it_is():
    bridged = timings(row("nvfuser: default rules", 125, bridge="bridge used"))
    for result in bridged, Sweep((SweepPoint(1, bridged),)):
        assert "bridge used" in repr(result) and "The bridge is" in repr(result)
    assert "bridge" not in repr(timings())


def test_a_share_of_bandwidth_is_explained_where_there_is_one():
    assert "It can pass 100%" in repr(timings().partition_table())
    assert "bandwidth" not in repr(timings(row("inductor", 1, partitions=(samples.FALLBACK,))).partition_table())


def test_a_partitions_eager_time_is_explained_where_backward_may_recompute():
    assert "recomputes" in repr(replace(timings(), backward=True).partition_table())
    assert "recomputes" not in repr(replace(timings(), backward=False).partition_table())


def test_the_partition_table_names_schedulers():
    assert "inner_persistent" in repr(timings().partition_table())


def test_a_sweep_finds_where_the_regimes_cross(tmp_path):
    sweep = Sweep.load(samples.sweep().save(tmp_path / "s.json"))
    assert sweep.provenance == "recorded"
    assert sweep.regimes().crossing == pytest.approx(400)
    assert sweep.regimes("eager").crossing == pytest.approx(160)


@pytest.mark.parametrize("sizes", [(1, 4, 16), (1024, 4096, 16384), (64,)])
def test_one_regime_has_no_crossing(sizes):
    assert samples.sweep(sizes).regimes() is None


def test_a_row_keeps_its_own_eager_through_merges_and_files(tmp_path):
    first = timings(row("a", 100))
    second = timings(row("b", 200), eager=row("eager", 1200, "eager"))
    both = first.merged(second)
    for found in (both, both.merged(second), second.merged(both), Timings.load(both.save(tmp_path / "t.json"))):
        for each in (found["a"], first.fused):
            assert found.speedup(each) == pytest.approx(620 / 120)
            assert found.speedup(each, "kernel") == pytest.approx(6)
        assert found.speedup(found["b"]) == pytest.approx(1220 / 220)
    (line,) = (line for line in repr(both).splitlines() if line.startswith("our plan via a "))
    assert "5.17×" in line and "620 µs" in line and "600 µs" in line
    assert "its eager" not in repr(first)


@pytest.mark.parametrize("value", ["NaN", "-Infinity", "1e999", '[{"a": NaN}]', "[" * 200 + "]" * 200], ids=len)
@pytest.mark.parametrize("field", ["rules", "options"])
def test_what_could_not_be_saved_again_is_refused_on_loading(tmp_path, field, value):
    text = json.dumps(timings(row("a", 1, **{field: {"ops": "HERE"}})).to_dict())
    (tmp_path / "t.json").write_text(text.replace('"HERE"', value))
    with pytest.raises(ExplorerError, match=rf"damaged: timings.rows\[1\].{field}.ops"):
        Timings.load(tmp_path / "t.json")


@pytest.mark.parametrize(
    ("fields", "cause"), [({"compile_seconds": float("nan")}, "compile_seconds"), ({"rules": {"a": {1}}}, "set")]
)
def test_what_json_cannot_hold_is_named_and_the_old_file_stays(tmp_path, fields, cause):
    path = timings().save(tmp_path / "t.json")
    with pytest.raises(ExplorerError, match=cause):
        timings(row("a", 1, **fields)).save(path)
    assert Timings.load(path) == timings(provenance="recorded")


def test_a_note_goes_with_the_rows_that_it_was_about():
    noisy = timings(row("first", 10), notes=(NOISY_NOTE,))
    assert noisy.merged(timings(row("first", 10))).notes == ()
    assert noisy.merged(timings(row("second", 10))).notes == (NOISY_NOTE,)
