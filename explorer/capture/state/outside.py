"""Sorts all that a traced program got from outside its Python state: a call asks again, or the trace may not run."""

from __future__ import annotations

import functools
import logging
import os
import random
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from explorer.capture.state.code import only_reports
from explorer.capture.state.footprint import Footprint
from explorer.capture.state.holders import Owner
from explorer.capture.state.natives import (
    SEEDS,
    can_be_asked_again,
    native_attributes,
    package_of_function,
    why_opaque,
    why_unsure,
)
from explorer.capture.state.questions import Questions
from explorer.capture.state.random_state import has_random_state, random_state_of, set_random_state
from explorer.capture.state.walk import CACHED_FUNCTION, Identity, Walk, cached_results
from explorer.graph.origin import Origin
from explorer.torch_internals.settings import getter_of, ways_to_read

Locate = Callable[[], Origin]

ASKS_ID = "asks for an object's id()"
GRAD_MODE_WORDS = {"is_grad_enabled", "requires_grad", "grad_fn", "is_leaf"}
# These lead to objects that are not part of the state.
_BACK_DOORS = {"import_module", "__import__", "f_globals", "f_locals", "f_builtins"}


class Outside:
    """Collects what a trace read from outside its state.

    `unwatched` has each cause for which the trace may not run, as words that complete "It ...", and its line.
    """

    def __init__(self) -> None:
        self.questions = Questions()
        self.unwatched: dict[str, Origin] = {}
        self._draws: dict[int, _Draws] = {}
        self._seeded: dict[int, random.Random] = {}  # made by the program, and so the same in each call
        self._settings: dict[Callable[[Any], Any], tuple[Callable[[], Any], Any, Origin]] = {}
        self._not_in_inference: dict[str, Origin] = {}

    def refuse(self, cause: str, locate: Locate) -> None:
        """Notes a cause for which the trace may not run."""
        if cause not in self.unwatched:
            self.unwatched[cause] = locate()

    def note_call(self, function: Any, locate: Locate) -> None:
        """Judges a native function that the program is about to call."""
        owner = function.__self__
        if can_be_asked_again(function):
            self.questions.add(function, function)
        elif id(owner) in self._seeded:
            return
        elif cause := why_unsure(function):
            self.refuse(cause, locate)
            is_ready = isinstance(owner, torch.Generator) or (isinstance(owner, random.Random) and vars(owner))
            if is_ready and has_random_state(owner):
                self._draws.setdefault(id(owner), _Draws(owner)).before_draw()
        elif package_of_function(function) == "torch":
            self.questions.add_setting(function, ways_to_read(function))
            if function not in self._settings and (read := getter_of(function)):
                self._note_setter(function, read, locate)

    def note_return(self, function: Any) -> None:
        if draws := self._draws.get(id(function.__self__)):
            draws.after_draw()

    def note_seed(self, generator: random.Random, seed: object) -> None:
        """Notes a generator that the program makes with a seed of its own. A new one has no attributes yet."""
        if seed is None:
            self._seeded.pop(id(generator), None)
        elif not vars(generator):
            self._seeded[id(generator)] = generator

    def note_variable(self, environment: Any, name: Any) -> None:
        """Has each call check one environment variable, or all of them if `name` is None."""
        read = environment.copy if name is None else functools.partial(environment.get, name)
        if name is None or type(name) is (str if environment is os.environ else bytes):
            self.questions.add((id(environment), name), read)

    def note_logger(self, logger: logging.Logger) -> None:
        self.questions.add(id(logger), lambda: (logger.level, logger.getEffectiveLevel(), logger.manager.disable))

    def note_inference_matters(self, cause: str, locate: Locate) -> None:
        """Notes that the program got an answer which holds only outside inference mode."""
        if cause not in self._not_in_inference:
            self._not_in_inference[cause] = locate()

    def note_objects(self, footprint: Footprint, walk: Walk, start: Origin) -> None:
        """Judges each object that the program can have touched. Native code can be entered without a call."""
        names = {name for ran in footprint.users_lines() for name in ran.line.loaded}
        for value, ran in footprint.touched(walk).values():
            kind = type(value)
            is_users = ran is None or ran.owner is Owner.USER
            if kind is types.BuiltinFunctionType:
                cause = None if can_be_asked_again(value) else why_unsure(value)
                if not cause and package_of_function(value) == "torch":
                    self.questions.add_setting(value, ways_to_read(value))
            elif id(value) in walk.too_large:
                cause = f"uses a {kind.__name__} that holds too many objects to watch"
            elif walk.is_closed(value) and is_users:
                cause = f"uses a {kind.__name__} in a way that cannot be watched"
            else:
                cause = why_opaque(value)
            if cause:
                self.unwatched.setdefault(cause, ran.origin if ran else start)
            elif is_users:
                self._ask_about(value, walk)
                self._ask_attributes(value, names)
        for ran in footprint.users_lines():
            if ran.line.loaded & _BACK_DOORS or ("sys", "modules") in ran.line.pairs:
                self.unwatched.setdefault("looks up a module or a frame, which cannot be watched", ran.origin)
            if "id" in ran.line.globals and "id" not in ran.seen.globals:  # no event shows a call from `map`
                self.unwatched.setdefault(ASKS_ID, ran.origin)
        for ran in footprint.hidden_closures(walk):
            self.unwatched.setdefault("reads a variable of a function that cannot be found", ran.origin)
        for word in ("get_rng_state", "set_rng_state"):
            for ran in footprint.mentioning(word):
                self.unwatched.setdefault(SEEDS, ran.origin)

    def note_modes(self, footprint: Footprint, backward: bool) -> None:
        """Has each call check the modes of autograd that the user's code asks for. A trace sets its own."""
        if footprint.users_line(GRAD_MODE_WORDS) and not backward:
            self.questions.add(torch.is_grad_enabled, torch.is_grad_enabled)
        if ran := footprint.users_line({"is_inference_mode_enabled"}):
            self._not_in_inference["asks for inference mode, which a trace turns off"] = ran.origin
        if self._not_in_inference:
            self.questions.add(torch.is_inference_mode_enabled, torch.is_inference_mode_enabled)
            if torch.is_inference_mode_enabled():
                self.unwatched.update(self._not_in_inference)

    def undo(self) -> None:
        """Takes back the program's draws of random numbers, and the settings of torch's that it left changed."""
        for draws in self._draws.values():
            draws.undo()
        for write, (read, before, origin) in self._settings.items():
            if read() != before:
                self.unwatched.setdefault(f"changes a setting of torch's ({write.__name__.strip('_')})", origin)
                write(before)
        self._draws.clear()
        self._settings.clear()

    def _note_setter(self, write: Any, read: Callable[[], Any], locate: Locate) -> None:
        try:
            self._settings[write] = read, read(), locate()
        except (TypeError, RuntimeError):  # it is not one setting that can be read
            return

    def _ask_attributes(self, value: Any, names: set[str]) -> None:
        """Asks for those of `names` that no holder shows: native ones, and those of a progress bar or the like."""
        kind: Any = type(value)
        if issubclass(kind, torch.Tensor):
            return
        hidden = names & native_attributes(kind)
        if only_reports(kind.__module__) and kind.__dictoffset__:
            hidden |= names & vars(value).keys()
        for name in hidden:
            self.questions.add_attribute(value, name)

    def _ask_about(self, value: Any, walk: Walk) -> None:
        kind = type(value)
        if kind is CACHED_FUNCTION:
            held = Identity(*cached_results(value))
            self.questions.add(id(value), lambda: set(held.ids) <= set(map(id, cached_results(value))))
        elif issubclass(kind, logging.Logger):
            self.note_logger(value)
        elif kind in (list, set) and id(value) not in walk.whole:  # Python's or torch's own, such as sys.argv
            self.questions.add(id(value), lambda: Identity(*value))
        elif kind is dict and id(value) not in walk.whole and value is not sys.modules and id(value) in walk.numbers:
            self.questions.add(id(value), lambda: Identity(*value, *value.values()))


class _Draws:
    """Undoes the program's use of a generator, unless another thread drew too, which would then repeat itself."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self._first = self._latest = random_state_of(generator)
        self._is_alone = True

    def before_draw(self) -> None:
        self._is_alone &= random_state_of(self._generator) == self._latest

    def after_draw(self) -> None:
        self._latest = random_state_of(self._generator)

    def undo(self) -> None:
        if self._is_alone and random_state_of(self._generator) == self._latest:
            set_random_state(self._generator, self._first)
