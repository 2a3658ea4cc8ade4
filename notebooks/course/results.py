"""Shows a live result, and then the same experiment as it was recorded on a GPU."""

from pathlib import Path

from IPython.display import Markdown, display

from course import recorder

RECORDINGS = Path(__file__).with_name("recordings")


def report(name, live, *, show=None):
    """`live` is a Timings or a Sweep. `show(result)` is an extra view of the GPU's result, such as a plot."""
    recorder.keep(name, live)
    on_gpu = live.hardware.device == "cuda"
    display(Markdown(f"#### Live: measured by this run, on {live.hardware}"), live)
    if show and on_gpu:
        display(show(live))
    path = RECORDINGS / f"{name}.json"
    if not path.exists():
        display(Markdown(f"No GPU recording is named `{name}`."))
        return
    recorded = type(live).load(path)
    display(Markdown(f"#### Recorded earlier, on {recorded.hardware}"), recorded)
    if show and not on_gpu:
        display(show(recorded))
