"""Holds slow work still, so that a test can act while it is under way. Its source is run in the notebook's kernel."""

import threading

from explorer.fusers.inductor.fuser import Inductor
from explorer.measure.jobs import Job

gate = threading.Event()
gate.set()


def hold_at_the_gate():
    schedule, measure = Inductor.group, Job._measure

    def held_schedule(fuser, *args):
        assert gate.wait(120)
        return schedule(fuser, *args)

    def held_measure(job):
        assert gate.wait(120)
        return measure(job)

    Inductor.group, Job._measure = held_schedule, held_measure
