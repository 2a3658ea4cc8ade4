import json
from dataclasses import replace

import pytest
from measure import samples
from measure.samples import row, stat, timings

from explorer import ExplorerError, Sweep, Timings
from explorer.measure.timings import Hardware, Stat
from explorer.measure.wall import noise_notes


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
        assert "WRONG RESULT from nvfuser: views=trim" in text
        assert "backward P1 ran eagerly. Boom" in text
        assert "nvfuser executor · Made-up GPU · measured" in text


def test_names_stay_text_in_html():
    assert "<script>" not in timings(row("<script>", 1), program="<script>")._repr_html_()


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
