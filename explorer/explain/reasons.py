"""All that is asked of the fuser that made a grouping. Nothing else reaches into a fuser's own folder."""

from explorer.explain.partitioner.apart import why_apart
from explorer.explain.partitioner.reasons import edge_reason, reason_for
from explorer.explain.partitioner.remedy import Remedies
from explorer.explain.partitioner.replay import ReplayStep, replay

__all__ = ["Remedies", "ReplayStep", "edge_reason", "reason_for", "replay", "why_apart"]
