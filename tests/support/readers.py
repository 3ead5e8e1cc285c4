"""Numbered messages in a log, where the number of each is its offset."""

import contextlib

import pytest

import rbmq
from tests.support.brokers import numbered, publish_numbered
from tests.support.outages import Remote
from tests.support.waiting import WAIT


def store(pub, numbers, topic="t", size=1000):
    publish_numbered(pub, numbers, topic, size)
    pub.flush(WAIT)


def expect_stored(reader, offsets, size=1000):
    for offset in offsets:
        message = reader.receive(WAIT)
        assert (message.offset, message.data == numbered(offset, size)) == (offset, True)


def offsets_until_failure(reader, complaint):
    """What it receives before a `LogError`, which every later call repeats."""
    offsets = []
    with contextlib.suppress(rbmq.LogError):
        while True:
            offsets += [message.offset for message in reader.receive_many(timeout=WAIT)]
    with pytest.raises(rbmq.LogError, match=complaint):
        reader.receive(WAIT)
    return offsets


def remote_reader(logged, own, pattern=">", **options):
    """A reader of the log "t", and the gateway through which it connects."""
    remote = Remote(logged, own)
    return remote.subscriber(pattern, log="t", **options), remote.gateway
