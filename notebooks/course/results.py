"""Shows a live result, and then the same experiment as it was recorded on a GPU."""

from pathlib import Path

from IPython.display import Markdown, display

from course import recorder
from explorer import Sweep, Timings

RECORDINGS = Path(__file__).with_name("recordings")


def report(name, live, *, show=None):
    """`live` is a Timings, a Sweep or None. `show(result)` is an extra view of the GPU's result, such as a plot."""
    on_gpu = live is not None and live.hardware.device == "cuda"
    if live is not None:
        recorder.keep(name, live)
        # A notebook keeps its outputs, so the heading has to stay true for whoever opens it later.
        display(Markdown(f"#### Measured when this cell was last run, on {live.hardware}"), live)
    if show and on_gpu:
        display(show(live))
    path = RECORDINGS / f"{name}.json"
    if not path.exists():
        display(Markdown(f"No GPU recording is named `{name}`."))
        return
    recorded = (Sweep if isinstance(live, Sweep) else Timings).load(path)
    display(Markdown(f"#### Recorded for the course, on {recorded.hardware}"), recorded)
    if show and not on_gpu:
        display(show(recorded))
