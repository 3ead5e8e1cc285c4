"""One client's stall, or its death, takes nothing that another needs."""

import itertools

import pytest

import rbmq
from tests.support.brokers import SMALL_BUFFER, Embedded, numbered, publish_until_held
from tests.support.tasks import fill, soon
from tests.support.waiting import BRIEF, SILENCE, WAIT, background, blocked, until

MIB = 1 << 20


@pytest.mark.parametrize("options", [{"group": "g"}, {"on_slow": "drop"}], ids=["group", "drop"])
@pytest.mark.parametrize("share", [0.2, 0.4])
def test_keeping_the_last_view_leaves_room_for_any_next_message(mq, options, share):
    sub, pub = mq.subscriber("t", copy=False, **options), mq.publisher()
    for number, part in enumerate([share, 0.7, share, share, 3]):
        data = numbered(number, int(SMALL_BUFFER * part))
        pub.publish("t", data)
        kept = sub.receive(timeout=WAIT)
        assert kept.data == data
        # The broker has heard of all that it will hear of once an answer has come back.
        sub.unsubscribe("other")
    assert sub.dropped == 0


@pytest.fixture
def tight(listen, make_config, own):
    return Embedded(
        listen, make_config(buffer_size=SMALL_BUFFER, broker={"max_memory": "256MiB"}), own
    )


@pytest.mark.heavy
def test_stalled_dropping_readers_leave_memory_to_others(tight):
    mq = tight
    for _ in range(6):
        mq.subscriber("big", on_slow="drop")
    worker, reader = mq.subscriber("job", group="g"), mq.subscriber("job", on_slow="drop")
    pub = mq.publisher()
    pub.publish("big", bytes(64 * MIB))
    pub.publish("job", bytes(2 * MIB))
    assert [len(each.receive(timeout=WAIT).data) for each in (worker, reader)] == [2 * MIB] * 2


@pytest.mark.heavy
def test_a_large_reply_does_not_wait_behind_large_messages(tight):
    mq = tight
    mq.subscriber("big")
    for _ in range(4):
        mq.publisher().publish("big", bytes(62 * MIB))
    until(lambda: mq.broker.stats()["messages_in"] >= 1)
    service = mq.subscriber("service")
    asking = background(mq.publisher().request, "service", b"", timeout=WAIT)
    service.receive(timeout=WAIT).reply(bytes(20 * MIB))
    assert len(asking.result(WAIT).data) == 20 * MIB


def test_a_flush_fails_if_a_close_gives_up_on_its_messages(mq):
    mq.subscriber("t")
    pub = mq.publisher()
    publish_until_held(pub)
    flushing = blocked(pub.flush)
    with pytest.raises(TimeoutError, match="not sent"):
        pub.close(timeout=BRIEF)
    assert isinstance(flushing.exception(WAIT), rbmq.Closed)


@pytest.mark.asyncio
async def test_a_flush_fails_though_it_looks_again_only_after_that_close_is_complete(aio):
    await aio.subscriber("t")
    pub = await aio.publisher()
    await fill(pub)
    (flushing,) = await aio.blocked(pub.flush())
    with pytest.raises(TimeoutError, match="not sent"):
        await pub.close(timeout=0)
    with pytest.raises(rbmq.Closed, match="before all that it had was routed"):
        await soon(flushing)


def test_max_stall_spares_a_busy_worker_that_holds_nobody_back(listen, make_config, own):
    config = make_config(buffer_size=SMALL_BUFFER, broker={"max_stall": SILENCE / 4})
    mq = Embedded(listen, config, own)
    worker = mq.subscriber("job", group="g", name="worker")
    mq.subscriber("t", name="stalled")
    pub = mq.publisher()
    pub.publish_many("job", itertools.repeat(bytes(1000), 50))
    pub.publish_many("t", itertools.repeat(bytes(1000), 500))
    pub.flush(WAIT)
    assert mq.names("subscribers") == ["worker"]
    assert [len(worker.receive(timeout=WAIT).data) for _ in range(50)] == [1000] * 50
