"""While several tenants are active, the broker moves and copies bytes in steps."""

import random
import threading

import pytest

import rbmq
from tests.support.tenants import tenants_in
from tests.support.waiting import WAIT, background

SIZES = 0, 100, 70_000, 256 << 10, 300_000, 700_000


@pytest.fixture
def loud(start, tmp_path, request):
    """The clients of a tenant that has company."""
    mq = start(buffer_size=request.param, broker=tenants_in(tmp_path, loud={}, quiet={}))
    sub, pub, done = mq["quiet"].subscriber("t"), mq["quiet"].publisher(), threading.Event()

    def chat():
        while not done.wait(0.002):
            pub.publish("t", b"")
            sub.receive(WAIT)

    chatting = background(chat)
    yield mq["loud"]
    done.set()
    chatting.result(WAIT)


def payloads(seed):
    dice = random.Random(seed)
    return [dice.randbytes(dice.choice(SIZES)) for _ in range(30)]


@pytest.mark.parametrize("loud", ["128KiB", "32MiB"], indirect=True)
def test_long_messages_reach_every_kind_of_subscriber_whole_and_in_order(loud):
    roomy = {"config": rbmq.Config.load(loud.config).replace(buffer_size="64MiB")}
    subs = [
        loud.subscriber("t.*", on_slow=policy, group=group and policy, **roomy)
        for policy in ("block", "drop", "drop_oldest")
        for group in (None, True)
    ]
    sent = {f"t.{seed}": payloads(seed) for seed in range(2)}
    for sending in [background(loud.publisher().publish_many, *each) for each in sent.items()]:
        sending.result(WAIT)
    for sub in subs:
        got = {topic: [] for topic in sent}
        for _ in range(sum(map(len, sent.values()))):
            message = sub.receive(WAIT)
            got[message.topic].append(message.data)
        assert got == sent


@pytest.mark.parametrize("loud", ["32MiB"], indirect=True)
def test_a_filter_that_just_uses_up_a_turn_leaves_time_to_copy(loud):
    sub, pub = loud.subscriber("t", where="h LIKE '%x%'", on_slow="drop"), loud.publisher()
    for length in range(8000, 11_000, 200):
        pub.publish("t", bytes(300_000), {"h": "a" * length + "x"})
        assert len(sub.receive(WAIT).headers["h"]) == length + 1
