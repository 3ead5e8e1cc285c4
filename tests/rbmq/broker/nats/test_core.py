"""The core protocol, on the wire."""

import collections
import random

import pytest

import rbmq
from tests.support.brokers import numbered
from tests.support.nats import OK, PING, PONG, Err, Msg, connect, header_text, pub
from tests.support.waiting import background, until

NO_RESPONDERS = header_text(status="503")


def test_the_port_is_off_by_default(listen, config):
    with rbmq.Broker(listen, config=config) as broker:
        assert broker.nats_address is None


def test_info_says_what_the_broker_offers(start, carrier):
    mq = start({"max_message_size": "2MiB", "data_dir": None})
    first, second = mq.stranger().info, mq.stranger().info
    assert f"{first['host']}:{first['port']}" == mq.nats_address
    assert (first["proto"], first["headers"], first["max_payload"]) == (1, True, 2 << 20)
    assert first.get("tls_required", False) == (carrier == "tls")
    assert not {"jetstream", "auth_required", "ldm"} & set(first)
    assert first["client_id"] != second["client_id"]


@pytest.mark.every_transport
def test_each_subscription_that_matches_gets_the_message_in_order(mq):
    listener = mq.talker("a.*", "a.>", "b")
    mq.talker().sync(pub("a.x", b"1"), pub("b", b"2", "back"), pub("a.x.y"), pub("c", b"4"))
    assert sorted(listener.sync(), key=lambda message: message.sid) == [
        Msg("a.x", "1", b"1"),
        Msg("a.x", "2", b"1"),
        Msg("a.x.y", "2"),
        Msg("b", "3", b"2", "back"),
    ]


def test_a_connection_gets_messages_in_order_across_its_subscriptions(mq):
    listener, topics = mq.talker("a", "b", "c"), random.Random(1).choices("abc", k=3000)
    sent = background(mq.talker().sync, *(pub(t, b"%d" % n) for n, t in enumerate(topics)))
    assert [listener.read()[::2][:2] for _ in topics] == [
        (topic, b"%d" % number) for number, topic in enumerate(topics)
    ]
    sent.result()


@pytest.mark.parametrize(
    "headers",
    [
        header_text("Key: value", "Other: 1"),
        header_text("Key: one", "Key: two"),
        header_text("tight:value", "wide:   value  "),
        header_text("Key: value", status="404 No Messages"),
    ],
)
def test_headers_arrive_as_they_were_sent(mq, headers):
    plain = mq.talker("t", headers=False, no_responders=False)
    assert mq.talker("t").sync(pub("t", b"x", "r", headers)) == [Msg("t", "1", b"x", "r", headers)]
    assert plain.sync() == [Msg("t", "1", b"x", "r")]


def test_a_group_shares_its_messages_and_others_get_them_all(mq):
    members, other = [mq.talker("t workers") for _ in range(3)], mq.talker("t")
    publisher = mq.talker()
    for number in range(30):
        publisher.sync(pub("t", bytes([number])))
    shares = [[message.payload[0] for message in member.sync()] for member in members]
    assert sorted(number for share in shares for number in share) == list(range(30))
    assert all(shares)
    assert len(other.sync()) == 30


def test_a_request_that_nobody_gets_is_answered_by_the_broker(mq):
    request = pub("nobody", b"?", "inbox.1")
    assert mq.talker("inbox.*").sync(request) == [Msg("inbox.1", "1", headers=NO_RESPONDERS)]
    assert mq.talker("inbox.*", no_responders=False).sync(request) == []


def test_a_subscription_ends_after_its_count_which_includes_earlier_messages(mq):
    talker = mq.talker("t")
    heard = talker.sync(pub("t", b"0"), "UNSUB 1 3", *(pub("t", b"%d" % n) for n in range(1, 6)))
    assert [message.payload for message in heard] == [b"0", b"1", b"2"]
    assert talker.sync("SUB t 1", pub("t", b"again")) == [Msg("t", "1", b"again")]


def test_a_member_with_a_count_leaves_the_rest_to_the_others(mq):
    brief, steady = mq.talker("t g"), mq.talker("t g")
    brief.sync("UNSUB 1 2")
    mq.talker().sync(*(pub("t", bytes([number])) for number in range(100)))
    few = brief.sync()
    rest = [steady.read() for _ in range(100 - len(few))]
    assert len(few) <= 2
    assert sorted(message.payload[0] for message in few + rest) == list(range(100))


def test_operations_take_effect_in_the_order_in_which_they_were_sent(mq):
    heard = mq.talker().sync(
        *(pub("t", b"early"), "SUB t 7", pub("t", b"in time"), "UNSUB 7", pub("t", b"late"))
    )
    assert heard == [Msg("t", "7", b"in time")]


def test_without_echo_a_client_gets_only_the_messages_of_others(mq):
    deaf, other = mq.talker("t", "t g", echo=False), mq.talker("t g")
    assert deaf.sync(*[pub("t", b"own")] * 10) == []
    assert len(other.sync()) == 10
    other.sync("UNSUB 1", pub("t", b"other"))
    assert [message.payload for message in deaf.sync()] == [b"other"] * 2


def test_a_verbose_client_hears_of_each_operation(mq):
    heard = mq.stranger().sync(connect(verbose=True), "SUB t 1", pub("t", b"x"), "UNSUB 1", PONG)
    assert heard == [OK, OK, OK, Msg("t", "1", b"x"), OK]


def test_a_person_at_a_terminal_needs_no_connect_and_no_capitals(mq):
    heard = mq.stranger().send(b"sub  t\t1\n", b"pub t 2\r\nhi\r\n", b"ping\n").until(PONG)
    assert heard == [OK, OK, Msg("t", "1", b"hi")]


@pytest.mark.every_transport
@pytest.mark.parametrize("size", [0, 1, 65_000, 70_000, 300_000, 3 << 20])
def test_a_message_of_any_size_arrives_whole(mq, size):
    payload, listener = random.Random(size).randbytes(size), mq.talker("t", "t g")
    sent = background(mq.talker().sync, *[pub("t", payload, headers=header_text("A: b"))] * 3)
    heard = [listener.read() for _ in range(6)]
    assert collections.Counter(message.sid for message in heard) == {"1": 3, "2": 3}
    assert all(message.payload == payload for message in heard)
    assert sent.result() == []


def test_what_a_client_sent_before_it_hung_up_is_delivered(mq):
    listener, publisher = mq.talker("t"), mq.talker()
    publisher.send(*(pub("t", numbered(number)) for number in range(100))).close()
    assert [listener.read().payload for _ in range(100)] == list(map(numbered, range(100)))


def test_a_drain_gets_all_that_was_routed_before_it(mq):
    listener = mq.talker("t")
    mq.talker().sync(*(pub("t", numbered(number)) for number in range(50)))
    assert [m.payload for m in listener.sync("UNSUB 1")] == list(map(numbered, range(50)))


def test_the_statistics_show_nats_clients(mq):
    listener = mq.talker("t", "_INBOX.aaaaaaaaaaaaaaaaaaaaaa.*", name="ear")
    mq.talker(name="mouth").sync(pub("t", b"12345"))
    stats = mq.broker.stats()
    (publisher,), (subscriber,) = stats["publishers"], stats["subscribers"]
    assert (publisher["name"], publisher["transport"], publisher["bytes"]) == ("mouth", "nats", 5)
    assert (subscriber["name"], subscriber["patterns"]) == ("ear", ["t", "_INBOX"])
    listener.close()
    until(lambda: mq.broker.stats()["connections"] == 1)


def test_a_stopping_broker_gives_notice_delivers_what_it_has_and_hangs_up(mq):
    listener = mq.talker("t")
    mq.talker().sync(pub("t", b"last"))
    stopped = background(mq.broker.close)
    message, notice = listener.until(None)
    assert (message.payload, notice["ldm"]) == (b"last", True)
    listener.close()
    stopped.result()


@pytest.mark.tcp_only
def test_an_idle_client_is_pinged_and_one_that_never_answers_is_cut_off(start):
    mq = start(peer_timeout="10ms")
    mute = mq.talker()
    assert [mute.read() for _ in range(4)] == [PING, PING, Err("Stale Connection"), None]


@pytest.mark.parametrize("answer", [[PONG], []])
def test_an_early_ping_of_nats_py_is_answered_whether_or_not_it_answers_ours(mq, answer):
    talker = mq.talker(lang="python3")
    assert talker.send(PING).read() == PING
    assert talker.send(*answer).read() == PONG


def test_a_late_answer_of_nats_py_does_not_count_for_its_next_ping(mq):
    talker = mq.talker(lang="python3")
    assert talker.sync() == []
    assert talker.send(PING, PONG, "SUB t 1", pub("t", b"queued"), PONG).until(PONG) == [
        Msg("t", "1", b"queued")
    ]
