"""What the command line prints of a recorded step."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Sequence

from explorer.plan import Plan
from explorer.wording import counted, listed

TOP_ADVICE = 5
_WRAP = textwrap.TextWrapper(110, subsequent_indent="   ", break_long_words=False, break_on_hyphens=False)


def as_text(plan: Plan, gpu: str | None) -> str:
    """Breaks that every training step has are only counted, unless they leave some code out."""
    breaks, advice = plan.program.breaks, plan.advice(gpu)
    own = [each for each in breaks if not each.is_routine or each.abandons_function]
    routine = f", besides {len(breaks) - len(own)} that every training step has" * (len(own) < len(breaks))
    heading = f"{counted(len(own), 'graph break') if own else 'No graph breaks'}{routine}{':' if own else '.'}"
    more = [f"And {len(advice) - TOP_ADVICE} more, in the page and in --json."] * (len(advice) > TOP_ADVICE)
    items = (f"{number}. {item}" for number, item in enumerate(advice[:TOP_ADVICE], 1))
    sections = wrapped([heading, *map(str, own)]), str(plan.predict(gpu)), wrapped([advice.headline, *items, *more])
    return "\n\n".join(sections)


def as_data(plan: Plan, gpu: str | None) -> dict[str, object]:
    breaks = [
        {"source": each.source, "reason": each.reason, "routine": each.is_routine} for each in plan.program.breaks
    ]
    return {"breaks": breaks, "prediction": plan.predict(gpu).to_dict(), "advice": plan.advice(gpu).to_dict()}


def about_files(held_back: Sequence[str], new_files: Sequence[str]) -> list[str]:
    sentences = []
    if held_back:
        sentences.append(f"Held back its writes to {listed(held_back)}.")
    if new_files:
        folder = os.path.commonpath(new_files)
        sentences.append(f"Kept what it downloaded, for the real run: {counted(len(new_files), 'file')} in {folder}.")
    return sentences


def wrapped(lines: Sequence[str]) -> str:
    return "\n".join(map(_WRAP.fill, lines))
