"""What the package raises and warns with, and the check on named choices."""

import difflib
import sys
import traceback
import warnings
from collections.abc import Iterable


class ExplorerError(Exception):
    """Every error that the package raises on purpose."""


class Advised(ExplorerError):
    """Its `advice` names the Python `argument` to pass, so a caller with a control for that can show `cause` alone."""

    def __init__(self, cause: str, argument: str, advice: str) -> None:
        super().__init__(cause, argument, advice)
        self.cause, self.argument, self.advice = cause, argument, advice

    def __str__(self) -> str:
        return f"{self.cause} {self.advice}"


class ExplorerWarning(UserWarning):
    """Every warning that the package gives."""


def warn(message: str) -> None:
    """Warn at the line that called into the package."""
    modules = (frame.f_globals.get("__name__", "explorer") for frame, _ in traceback.walk_stack(sys._getframe()))
    between = ("explorer", "torch", "contextlib")
    levels = (level for level, name in enumerate(modules, 1) if name.partition(".")[0] not in between)
    warnings.warn(message, ExplorerWarning, stacklevel=next(levels, 1))


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing if no known word is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def choice(setting: str, value: object, allowed: Iterable[str]) -> str:
    """`value` as one of `allowed`, whatever its case and padding."""
    allowed = list(allowed)
    word = str(value).strip().lower()
    if word not in allowed:
        listed = ", ".join(map(repr, allowed))
        raise ExplorerError(f"{setting}={value!r} is not one of {listed}.{did_you_mean(word, allowed)}")
    return word


def flag(setting: str, value: object) -> bool:
    """`value` as a bool. Strings are refused, since "false" would count as true."""
    if value not in (True, False):
        raise ExplorerError(f"{setting} must be True or False, not {value!r}.")
    return bool(value)


def unknown_setting(owner: str, name: str, known: Iterable[str]) -> ExplorerError:
    known = list(known)
    return ExplorerError(f"{owner} has no {name!r}. It takes {', '.join(known)}.{did_you_mean(name.lower(), known)}")
