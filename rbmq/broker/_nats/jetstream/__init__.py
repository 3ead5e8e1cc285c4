"""JetStream's API: a stream is a log, and a durable pull consumer is a group of workers."""

from rbmq.broker._nats.jetstream.api import JetStream

__all__ = ["JetStream"]
