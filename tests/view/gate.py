"""Holds slow work still, so that a test can act while it is under way. Its source is run in the notebook's kernel."""

import threading

from explorer.measure.jobs import Job
from explorer.partition.inductor.plans import InductorPlans

gate = threading.Event()
gate.set()


def hold_at_the_gate():
    schedule, measure = InductorPlans._scheduled, Job._measure

    def held_schedule(plans, options, progress):
        assert gate.wait(120)
        return schedule(plans, options, progress)

    def held_measure(job):
        assert gate.wait(120)
        return measure(job)

    InductorPlans._scheduled, Job._measure = held_schedule, held_measure
