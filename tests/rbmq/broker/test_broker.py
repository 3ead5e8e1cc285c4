"""Starting, statistics and closing."""

import time

import pytest

import rbmq
import rocketbufs
from tests.support.brokers import (
    FLOOD,
    Clients,
    await_backlog,
    expect_numbered,
    numbered,
    publish_numbered,
    publish_until_held,
    record_size,
)
from tests.support.owner import abandon
from tests.support.waiting import BRIEF, WAIT, background, blocked, until

pytestmark = pytest.mark.every_transport


def test_without_an_address_the_broker_listens_where_its_config_says(make_config, listen, own):
    config = make_config(broker={"listen": listen})
    broker = own(rbmq.Broker(config=config))
    assert not broker.address.endswith((":0", ":7420"))
    assert Clients(broker.address, config, own).still_serves()


@pytest.mark.parametrize("form", [str, rocketbufs.Config.load], ids=["str", "Config"])
def test_a_config_is_a_path_or_an_object(listen, make_config, own, form):
    config = form(make_config(broker={"max_message_size": 99_999}))
    clients = Clients(own(rbmq.Broker(listen, config=config)).address, config, own)
    with pytest.raises(rbmq.MessageTooLarge):
        clients.publisher().publish("t", bytes(100_000))


def test_a_port_in_use_is_named_and_the_first_broker_is_unharmed(mq):
    with pytest.raises(OSError, match="in use") as caught:
        rbmq.Broker(mq.address, config=mq.config)
    assert isinstance(caught.value, rbmq.Error)
    assert mq.address in str(caught.value)
    assert mq.still_serves()


@pytest.mark.parametrize("kind", [rbmq.Publisher, rbmq.Subscriber])
def test_no_broker_at_the_address_is_an_error_that_says_so(mq, kind):
    mq.broker.close()
    with pytest.raises(rbmq.ConnectionLost, match="broker") as caught:
        kind(mq.address, config=mq.config, timeout=0)
    assert mq.address in str(caught.value)


@pytest.mark.parametrize("kind", [rbmq.Publisher, rbmq.Subscriber])
def test_the_timeout_bounds_connecting_to_a_listener_that_is_no_broker(listen, config, own, kind):
    listener = own(rocketbufs.Listener(listen, config=config))
    with pytest.raises(TimeoutError):
        kind(listener.address, config=config, timeout=BRIEF)


@pytest.mark.parametrize("kind", [rbmq.Broker, rbmq.Publisher, rbmq.Subscriber])
def test_a_misspelt_config_key_is_named_with_the_nearest_one(mq, make_config, kind):
    with pytest.raises(rbmq.ConfigError, match=r"bufer_size.*buffer_size"):
        kind(mq.address, config=make_config(bufer_size=4096))


def test_two_brokers_in_one_process_keep_apart(mq, listen, own):
    other = Clients(own(rbmq.Broker(listen, config=mq.config)).address, mq.config, own)
    subscribers = [clients.subscriber("t") for clients in (mq, other)]
    for number, clients in enumerate((mq, other)):
        with clients.publisher() as pub:
            publish_numbered(pub, [number])
    for number, sub in enumerate(subscribers):
        expect_numbered(sub, [number])


def test_stats_count_what_came_in_went_out_and_matched_nobody(mq, active_transport, carrier):
    subscribers = [mq.subscriber("t", "u.*", name=name) for name in ("first", "second")]
    pub = mq.publisher(name="source")
    publish_numbered(pub, range(10))
    publish_numbered(pub, range(3), "unheard")
    pub.flush(timeout=WAIT)
    for sub in subscribers:
        expect_numbered(sub, range(10))
    stats = mq.broker.stats()
    assert (stats["messages_in"], stats["messages_out"], stats["unmatched"]) == (13, 20, 3)
    assert (stats["connections"], stats["blocked_seconds"]) == (3, 0)
    assert 13_000 <= stats["bytes_in"] < 14_000
    assert 20_000 <= stats["bytes_out"] < 21_000
    (publisher,) = stats["publishers"]
    assert publisher.pop("peer")
    assert publisher.pop("id")
    assert publisher == {
        "name": "source",
        "transport": active_transport,
        "messages": 13,
        "bytes": stats["bytes_in"],
        "user": None,
        "tenant": None,
        "encrypted": carrier == "tls",
        "backlog": 0,
        "held_by": None,
        "held_by_id": None,
        "held_for": 0,
    }
    assert sorted(
        (entry["name"], sorted(entry["patterns"]), entry["messages"], 2 * entry["bytes"])
        for entry in stats["subscribers"]
    ) == [(name, ["t", "u.*"], 10, stats["bytes_out"]) for name in ("first", "second")]
    assert {(each["on_slow"], each["dropped"]) for each in stats["subscribers"]} == {("block", 0)}


def test_clients_that_leave_vanish_from_stats_and_their_totals_stay(mq):
    with mq.subscriber("t") as sub, mq.publisher() as pub:
        publish_numbered(pub, range(5))
        expect_numbered(sub, range(5))
    until(lambda: mq.names("publishers") == mq.names("subscribers") == [])
    stats = mq.broker.stats()
    assert (stats["messages_in"], stats["messages_out"]) == (5, 5)


@pytest.mark.parametrize("size", [1000, 40_000])
def test_stats_tell_who_holds_whom_back(mq, size):
    mq.subscriber("other", name="innocent")
    slow, pub = mq.subscriber("t", name="slow ✈"), mq.publisher()
    numbers, began = range(FLOOD * 1000 // size), time.monotonic()
    publishing = background(publish_numbered, pub, numbers, size=size)

    def state():
        stats = mq.broker.stats()
        behind = [entry["name"] for entry in stats["subscribers"] if entry["backlog"]]
        return stats["publishers"][0]["held_by"], behind

    until(lambda: state() == ("slow ✈", ["slow ✈"]))
    stats = mq.broker.stats()
    before = stats["blocked_seconds"]
    assert stats["publishers"][0]["held_for"] <= before <= time.monotonic() - began
    until(lambda: mq.broker.stats()["blocked_seconds"] > before)
    expect_numbered(slow, numbers, size)
    publishing.result(WAIT)
    until(lambda: state() == (None, []))
    assert mq.broker.stats()["blocked_seconds"] == mq.broker.stats()["blocked_seconds"] > before


def test_closing_the_broker_first_hands_over_what_it_accepted(mq, make_config):
    sub, pub = mq.subscriber("t", config=make_config(buffer_size=4096)), mq.publisher()
    pub.publish_many("t", map(numbered, range(40)))
    # All of it fits the broker's buffer, and little of it the subscriber's.
    await_backlog(mq.broker, 40 - 4096 // record_size(1000), size=1000)
    with pytest.raises(TimeoutError):
        pub.flush(timeout=0)
    background(mq.broker.close).result(WAIT)
    expect_numbered(sub, range(40))
    mq.broker.close()
    with pytest.raises(TimeoutError):
        sub.receive(timeout=BRIEF)


@pytest.mark.parametrize("size", [1000, 20_000])
def test_messages_outlive_their_publisher(mq, size):
    sub = mq.subscriber("t")
    with mq.publisher() as pub:
        publish_numbered(pub, range(40_000 // size), size=size)
    until(lambda: mq.names("publishers") == [])
    expect_numbered(sub, range(40_000 // size), size)


def test_closing_a_publisher_waits_for_a_slow_subscriber(mq):
    sub, pub = mq.subscriber("t"), mq.publisher()
    count = publish_until_held(pub)
    closing = blocked(pub.close)
    expect_numbered(sub, range(count))
    closing.result(WAIT)


def test_a_close_that_times_out_says_how_much_was_not_sent(mq):
    mq.subscriber("t")
    pub = mq.publisher()
    publish_until_held(pub)
    with pytest.raises(TimeoutError, match=r"[1-9][\d,]* (bytes|messages)"):
        pub.close(timeout=BRIEF)
    pub.close()


PUBLISHER_CALLS = {
    "publish": lambda pub: publish_numbered(pub, range(FLOOD)),
    "publish_many": lambda pub: pub.publish_many("t", map(numbered, range(FLOOD))),
    "flush": lambda pub: pub.flush(),
}


@pytest.mark.parametrize("call", PUBLISHER_CALLS.values(), ids=PUBLISHER_CALLS)
def test_closing_a_publisher_wakes_its_blocked_calls(mq, call):
    mq.subscriber("t")
    pub = mq.publisher()
    publish_until_held(pub)
    waiting = blocked(call, pub)
    abandon(pub)
    assert isinstance(waiting.exception(WAIT), rbmq.Closed)
    with pytest.raises(rbmq.Closed):
        call(pub)


def test_closing_a_subscriber_wakes_its_blocked_calls_and_ends_iteration(mq):
    sub = mq.subscriber("t")
    forms = [sub.receive, sub.receive_many, sub.receive_arrow]
    waiting = list(map(blocked, forms))
    iterating = blocked(list, sub)
    sub.close()
    sub.close()
    assert [type(call.exception(WAIT)) for call in waiting] == [rbmq.Closed] * 3
    assert iterating.result(WAIT) == []
    for call in [*forms, lambda: sub.subscribe("u"), lambda: sub.unsubscribe("t")]:
        with pytest.raises(rbmq.Closed):
            call()
