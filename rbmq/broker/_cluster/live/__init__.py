"""Live topics across the brokers of a cluster."""

from rbmq.broker._cluster.live.crossing import Crossing

__all__ = ["Crossing"]
