"""Exactly-once batches in a cluster. All stages share one hidden, replicated log. Any broker takes
their publishers and commits (gateway.py), and the leader of that log decides (coordinator.py)."""

from rbmq.broker._cluster.staging.gateway import Staging

__all__ = ["Staging"]
