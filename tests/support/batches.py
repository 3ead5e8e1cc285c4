"""Exactly-once batches over many topics, and what a sharded log has of them."""

from rbmq._connector.staging import Committer, Staged, id_of
from tests.support.brokers import numbered
from tests.support.inboxes import numbers_of
from tests.support.logs import WRITER
from tests.support.waiting import WAIT, background, until

TOPICS = 12
# A live subscriber that reads nothing stops a batch of so many rows before its end.
LARGE = 3000


def publish_rows(pub, numbers, log="t"):
    for number in numbers:
        pub.publish(f"{log}.{number % TOPICS}", numbered(number), timeout=WAIT)


def stage_rows(mq, numbers, log="t", writer=WRITER):
    with mq.stager(writer) as pub:
        publish_rows(pub, numbers, log)
    return Staged(pub.stage, len(numbers), f"{log}.0")


def count_rows(mq, log="t"):
    return mq.entry(log)["next_offset"]


def abandon_midway(mq, stage):
    """Starts a commit of LARGE rows that a subscriber holds up, and never asks for it again."""
    with Committer(mq.address, WAIT, config=mq.config) as committer:
        background(committer.commit, WRITER, id_of("first run"), 0, [stage])
        assert until(lambda: count_rows(mq)) < LARGE


def expect_rows(mq, numbers, log="t"):
    """The log has these and no others, in their order within each topic."""
    assert count_rows(mq, log) == len(numbers)
    with mq.reader(log=log) as reader:
        found = numbers_of([reader.receive(timeout=WAIT) for _ in numbers])
    assert sorted(found, key=lambda n: n % TOPICS) == sorted(numbers, key=lambda n: n % TOPICS)
