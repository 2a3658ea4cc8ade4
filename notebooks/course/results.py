"""Shows a live result, and then the same experiment as it was recorded on a GPU."""

import json
from pathlib import Path

from IPython.display import Markdown, display

from course import history, recorder
from explorer import Sweep, Timings
from explorer.plan import Plan

RECORDINGS = Path(__file__).with_name("recordings")


def report(name, live, *, show=None):
    """Shows `live`, and then the recording called `name`, unless the reader has changed the experiment.

    `live` is a Timings, a Sweep or None. `show(result)` is an extra view of the GPU's result, such as a plot.
    """
    on_gpu = live is not None and live.hardware.device == "cuda"
    if live is not None:
        recorder.keep(name, live)
        _show_measured(live)
    if show and on_gpu:
        display(show(live))
    if (recorded := _recorded(name)) is None:
        return
    if change := _departure():
        unmeasured = " Without a GPU, this cell measures nothing either." * (live is None)
        display(
            Markdown(
                f"**The recording is left out, because it is not of this code:** {change}.{unmeasured}\n\n"
                "The text below is about the original code. To see its recording, run "
                f'`course.recording("{name}")`, or undo the change and run the notebook from the top.'
            )
        )
        return
    display(Markdown(f"#### Recorded for the course, on {recorded.hardware}"), recorded)
    if show and not on_gpu:
        display(show(recorded))


def recording(name: str) -> None:
    """Shows a recording by itself, whatever the reader has changed."""
    if (recorded := _recorded(name)) is not None:
        display(Markdown(f"#### Recorded from the course's original code, on {recorded.hardware}"), recorded)


def measure(plan: Plan) -> None:
    """Benchmarks a plan of the reader's own, which has no recording, and shows the result."""
    _show_measured(plan.benchmark())


def _show_measured(live: Timings | Sweep) -> None:
    # A notebook keeps its outputs, so the heading has to stay true for whoever opens it later.
    display(Markdown(f"#### Measured when this cell was last run, on {live.hardware}"), live)


def _recorded(name: str) -> Timings | Sweep | None:
    """Loads a recording, or says that there is none."""
    path = RECORDINGS / f"{name}.json"
    if not path.exists():
        display(Markdown(f"No GPU recording is named `{name}`."))
        return None
    return (Sweep if json.loads(path.read_bytes())["kind"] == "Sweep" else Timings).load(path)


def _departure() -> str | None:
    cells = history.cells_run()
    digests = (json.loads(path.read_bytes())["cells"] for path in RECORDINGS.glob("*.cells.json"))
    return history.departure(cells, digests) if cells else None
