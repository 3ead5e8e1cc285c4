"""Publishers and readers that outlive a broker which is killed again and again."""

import itertools
import random
import threading
from collections import defaultdict

import pytest

from tests.support.brokers import SMALL_BUFFER
from tests.support.log_files import files_of
from tests.support.waiting import WAIT, background, many

PUBLISHERS = 3
MESSAGES_PER_KILL = 300
# The first publisher gives this topic a buffer of its own.
APART = "t.0.apart"


def plan_of(publisher, count):
    """Topics, payloads, and whether to flush. The logs are t and u, and nothing keeps `free`."""
    chance = random.Random(publisher)
    topics = [f"t.{publisher}.a", f"t.{publisher}.apart", f"u.{publisher}", "free"]
    for number in range(count):
        size = SMALL_BUFFER + 999 if chance.random() < 0.02 else chance.randrange(2000)
        payload = b"%d:" % number + chance.randbytes(size)
        yield chance.choice(topics), payload, chance.random() < 0.03


def by_buffer(messages):
    """Order is promised among the messages that one publisher sent through one buffer."""
    buffers = defaultdict(list)
    for topic, payload in messages:
        buffers[topic.split(".")[1], topic == APART].append((topic, payload))
    return buffers


def facts(messages):
    return [(each.offset, each.timestamp, each.topic, each.data) for each in messages]


def take(reader, count):
    return [reader.receive(timeout=WAIT) for _ in range(count)]


@pytest.mark.every_transport
def test_all_that_was_flushed_is_kept_once_and_in_order_through_kills(
    make_killable, carrier, data_dir
):
    kills = many(50) if carrier == "tcp" else 4
    plans = [list(plan_of(n, kills * MESSAGES_PER_KILL // PUBLISHERS)) for n in range(PUBLISHERS)]
    sent = {
        log: [(topic, data) for plan in plans for topic, data, _ in plan if topic[0] == log]
        for log in "tu"
    }
    # Twice what a log will hold, so that it takes several files and retention removes none.
    mq = make_killable(
        {log: {"max_size": 2 * sum(len(data) for _, data in sent[log])} for log in sent}
    )
    chance = random.Random(0)
    moments = {n * MESSAGES_PER_KILL + chance.randrange(MESSAGES_PER_KILL) for n in range(kills)}
    published, turn = itertools.count(), threading.Lock()

    def publish(pub, plan):
        for topic, payload, flushes in plan:
            pub.publish(topic, payload, timeout=WAIT)
            if (moment := next(published)) in moments:
                with turn:
                    mq.crash()
                    moments.remove(moment)
            if flushes:
                pub.flush(WAIT)
        pub.flush(WAIT)

    readers = {log: mq.reader(log=log) for log in sent}
    live = {log: background(take, readers[log], len(sent[log])) for log in sent}
    publishers = [mq.publisher() for _ in plans]
    publishers[0].create_topic(APART)
    for publishing in [background(publish, *each) for each in zip(publishers, plans, strict=True)]:
        publishing.result(4 * WAIT)
    assert not moments

    seen = {log: live[log].result(WAIT) for log in sent}
    # From here on no publisher could make up for a loss.
    for pub in publishers:
        pub.close()
    mq.crash()
    for log in sent:
        kept = mq.messages(log)
        assert by_buffer((each.topic, each.data) for each in kept) == by_buffer(sent[log])
        assert facts(seen[log]) == facts(kept)
        assert kept[0].offset == 0
        assert readers[log].reconnects
        assert len(files_of(data_dir / "logs" / log)) > 1


@pytest.mark.tcp_only
def test_a_consumers_commit_survives_a_kill(make_killable):
    mq = make_killable()
    with mq.publisher() as pub, mq.reader(consumer="billing") as reader:
        pub.publish_many("t", [b"done", b"due"])
        reader.commit(reader.receive(timeout=WAIT))
    mq.crash()
    assert mq.reader(consumer="billing").receive(timeout=WAIT).data == b"due"
