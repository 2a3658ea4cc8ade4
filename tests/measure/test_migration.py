"""Files that earlier releases wrote open whole.

Each folder of format_1 is named for the commit whose code saved its files, from runs on a CPU. The calibration is that
commit's own for the H200. The two files beside the folders have made-up GPU figures, for the fields that a CPU lacks.
"""

import json
from pathlib import Path

import pytest
import torch

import explorer
from explorer import ExplorerError, Sweep, Timings
from explorer.cost.calibration import calibration_for

SAVED = Path(__file__).parent / "format_1"
RESULTS = [
    pytest.param(kind, SAVED / folder / name, id=f"{folder} {name}")
    for folder in ("", "da2fb91", "4e06f62")
    for kind, name in ((Timings, "timings.json"), (Sweep, "sweep.json"))
]


def holds(new, old):
    if isinstance(old, dict):
        return all(key == "provenance" or holds(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


def changed(path, change, folder):
    data = json.loads(path.read_text())
    change(data)
    (folder / path.name).write_text(json.dumps(data))
    return folder / path.name


@pytest.mark.parametrize(("kind", "path"), RESULTS)
def test_a_result_keeps_every_value_and_can_be_shown_and_saved_again(kind, path, tmp_path):
    found = kind.load(path)
    assert holds(found.to_dict(), json.loads(path.read_text()))
    assert "recorded" in repr(found) and found.plot().axes
    assert kind.load(found.save(tmp_path / "again.json")) == found


@pytest.mark.parametrize("release", ["da2fb91", "4e06f62"])
def test_rows_are_found_by_their_saved_labels(release):
    path = SAVED / release / "timings.json"
    found, (eager, *rows) = Timings.load(path), json.loads(path.read_text())["rows"]
    assert found["inductor: default rules"].name == "our plan via inductor: default rules"
    assert found["torch.compile"].name == "Inductor's plan via torch.compile"
    for row in rows:
        baseline = row.get("baseline") or eager
        assert found.speedup(found[row["label"]]) == baseline["wall"]["median"] / row["wall"]["median"]


def test_a_prediction_that_took_a_fallback_for_fused_is_not_shown(tmp_path):
    def fell_back(data):
        partitions = data["rows"][1]["partitions"]
        partitions.append(partitions[0] | {"status": "fallback"})

    first, later = (
        Timings.load(changed(SAVED / release / "timings.json", fell_back, tmp_path))
        for release in ("da2fb91", "4e06f62")
    )
    assert first.predicted_speedup(first[1]) is None and later.predicted_speedup(later[1]) > 1


def test_a_reason_does_not_speak_of_the_readers_machine(tmp_path):
    def on_a_gpu(data):
        data["rows"][1]["executor_reason"] = "it is the first choice, and it can run here"

    assert "the first choice\n" in repr(Timings.load(changed(SAVED / "da2fb91" / "timings.json", on_a_gpu, tmp_path)))


def test_a_field_that_every_release_wrote_is_not_filled_in(tmp_path):
    path = changed(SAVED / "da2fb91" / "timings.json", lambda data: data["rows"][1].pop("partitions"), tmp_path)
    with pytest.raises(ExplorerError, match="partitions is missing"):
        Timings.load(path)


def test_a_calibration_keeps_every_value_and_predicts():
    path = SAVED / "4e06f62" / "calibration.json"
    saved, now = json.loads(path.read_text()), json.loads(calibration_for(path).to_json())
    assert now == saved | {"format": 2, "host": [*saved["host"], *calibration_for("H100").host[-2:]]}
    prediction = explorer.capture(lambda x: x.sin().cos(), torch.randn(1024, 1024)).partition().predict(path)
    assert prediction.gpu == "H200" and 0 < prediction.fused < prediction.eager
