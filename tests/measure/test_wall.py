import itertools
from types import SimpleNamespace

import pytest

from explorer.measure import wall
from explorer.results.values import noise_notes

MS = 0.001


@pytest.fixture
def measure(monkeypatch):
    """Times steps that take the given durations, by a clock that only they advance."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(wall, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(wall, "BUDGET_SECONDS", 0.1)
    sandbox = SimpleNamespace(reset=lambda: None, synchronize=lambda: None, writes_to_inputs=True)

    def step_of(durations):
        def step():
            clock.now += next(durations)

        return step

    return lambda *durations: (wall.wall_times(sandbox, list(map(step_of, durations))), clock.now)


def test_steady_runners_take_one_round(measure):
    (fast, slow), seconds = measure(itertools.repeat(MS), itertools.repeat(3 * MS))
    assert (fast.median, slow.median) == pytest.approx((MS, 3 * MS))
    assert seconds == pytest.approx(0.2, abs=0.02)


def test_a_burst_of_noise_is_outlasted_and_every_runner_goes_on(measure):
    burst = itertools.chain([2 * MS, 6 * MS, 9 * MS] * 12, itertools.repeat(2 * MS))
    (steady, disturbed), _ = measure(itertools.repeat(MS), burst)
    assert disturbed.median == pytest.approx(2 * MS)
    assert steady.count == disturbed.count


def test_noise_that_never_settles_ends_and_is_called_unreliable(measure):
    times, seconds = measure(itertools.cycle([MS, 3 * MS, 9 * MS]))
    assert seconds == pytest.approx(wall.MAX_BUDGETS * 0.1, abs=0.1)
    assert "UNRELIABLE" in noise_notes(times)[0]
