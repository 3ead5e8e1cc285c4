"""Tokens, and what each user may do."""

import codecs
import itertools
import logging
import struct

import pyarrow as pa
import pytest

import rbmq
import rbmq.aio
from rbmq._connector.ranges import LogOffsets
from rbmq._connector.staging import Committer, Staged, StagePublisher, id_of
from rbmq._wire.patterns import lies_within, overlap
from tests.support.brokers import receive_until
from tests.support.logs import Logged
from tests.support.outages import await_reconnect
from tests.support.proxy import Gateway
from tests.support.raw_client import (
    ADDRESS,
    BID,
    REPLY,
    REQUEST,
    ask,
    open_stream,
    record,
    say_hello,
)
from tests.support.raw_peer import Kind, RawPeer, data
from tests.support.users import token, user_keys
from tests.support.waiting import WAIT, background, until

USERS = {
    "root": {"publish": [">"], "subscribe": [">"], "admin": True},
    "ann": {"publish": ["a.>", "ask.ann"], "subscribe": ["a.>", "ask.ann"]},
    "amy": {"publish": ["a.>"], "subscribe": ["a.*"]},
    "bob": {"publish": ["b.*"], "subscribe": ["b.*"]},
    "idle": {},
}
LOGS = {"logs.a.topics": ["a.>"], "logs.b.topics": ["b.>"]}
ROOT, ANN, AMY, BOB, IDLE = ({"token": token(name)} for name in USERS)
WRITER = id_of("query")


@pytest.fixture
def config_of(make_config, tmp_path):
    def make(**changes):
        users = user_keys(tmp_path, **USERS | changes)
        return make_config(broker={"data_dir": str(tmp_path / "data"), **LOGS, **users})

    return make


@pytest.fixture
def mq(listen, config_of, own, tmp_path):
    return Logged(listen, config_of(), own, tmp_path / "data")


@pytest.fixture
def spy(mq):
    return mq.subscriber(">", **ROOT)


def seen_by(spy, mq):
    mq.publisher(**ROOT).publish("end", b"")
    return [message.topic for message in receive_until(spy, "end")]


@pytest.fixture
def raw(mq, own):
    def connect(role, user, **more):
        peer = own(RawPeer.dial(mq.address)).greet()
        assert say_hello(peer, role, **user, **more)["op"] == "ok"
        return peer

    return connect


def open_raw(peer):
    return open_stream(peer, limit=rbmq.Config().broker.max_message_size)


@pytest.mark.every_transport
@pytest.mark.parametrize(
    ("wrong", "cause"), [(None, "has no token"), ("s3cret-an", "no user with this token")]
)
def test_a_missing_or_wrong_token_is_refused_once_and_shown_nowhere(mq, caplog, wrong, cause):
    caplog.set_level(logging.DEBUG)
    for kind in (rbmq.Publisher, rbmq.Subscriber, rbmq.Admin):
        with pytest.raises(rbmq.NotAuthorized, match=cause) as refusal:
            kind(mq.address, config=mq.config, token=wrong, timeout=None)
        assert "s3cret" not in str(refusal.value)
    pub = mq.publisher(**ANN)
    stats = mq.broker.stats()
    assert (stats["refused"]["token"], stats["publishers"][0]["user"]) == (3, "ann")
    assert cause in caplog.text
    # A debugger, or a report of a crash, shows the attributes of the client and of its parts.
    attributes = [getattr(each, "__dict__", None) for each in (pub, *vars(pub).values())]
    shown = [caplog.text, stats, pub, attributes, rbmq.Config.load(mq.config)]
    assert "s3cret" not in repr(shown)


@pytest.mark.asyncio
async def test_the_asyncio_clients_take_tokens(mq):
    async with (
        rbmq.aio.Subscriber(mq.address, "a.b", config=mq.config, **ANN) as sub,
        rbmq.aio.Publisher(mq.address, config=mq.config, **AMY) as pub,
    ):
        with pytest.raises(rbmq.NotAuthorized):
            await pub.publish("b.a", b"")
        await pub.publish("a.b", b"yes")
        assert (await sub.receive(WAIT)).data == b"yes"
    with pytest.raises(rbmq.NotAuthorized):
        async with rbmq.aio.Publisher(mq.address, config=mq.config):
            pass


@pytest.mark.every_transport
def test_every_way_to_publish_is_held_to_the_permission_and_loses_nothing_else(mq, spy):
    pub = mq.publisher(**ANN)
    pub.create_topic("b.own")
    pub.publish("a.first", b"")
    for attempt in (
        lambda: pub.publish("b.x", b""),
        lambda: pub.publish("b.x", b""),
        lambda: pub.publish("b.own", b""),
        lambda: pub.publish("a", b"", {"n": 1}),
        lambda: pub.publish_many("b.x", [b""]),
        lambda: pub.publish_batch([("b.x", b"")]),
        lambda: pub.request("b.x", b""),
        lambda: pub.publish_arrow(pa.record_batch({"value": ["v"]}), topic="b.x"),
        lambda: pub.publish_arrow(pa.record_batch({"value": ["v"] * 2, "topic": ["a.x", "b.x"]})),
    ):
        with pytest.raises(rbmq.NotAuthorized, match=r"may not publish on .*'a\.>', 'ask\.ann'"):
            attempt()
    with pytest.raises(rbmq.NotAuthorized, match="covers no topic"):
        mq.publisher(**IDLE).publish("a.x", b"")
    pub.publish("a.last", b"")
    pub.flush(WAIT)
    assert seen_by(spy, mq) == ["a.first", "a.last"]


@pytest.mark.tcp_only
@pytest.mark.parametrize("stage", [{}, {"stage": f"{WRITER}-{'0' * 32}"}], ids=["live", "staged"])
def test_the_broker_cuts_off_a_client_that_sends_what_it_may_not(mq, spy, raw, stage):
    peer = raw("publisher", ANN, **stage)
    open_raw(peer)
    peer.send(data(BID, record(b"a.x") + record(b"b.x") + record(b"a.y")))
    assert "outside the permission" in peer.expect_rejection()
    assert seen_by(spy, mq) == ([] if stage else ["a.x"])
    assert mq.broker.stats()["logs"][1]["next_offset"] == 0


@pytest.mark.tcp_only
@pytest.mark.parametrize(("end", "size"), [("flush", 3), ("close", 3), ("flush", 0)])
def test_what_a_restart_forbids_is_dropped_aloud_and_the_rest_is_sent(
    mq, config_of, own, end, size
):
    gateway = own(Gateway(mq.address))
    pub = own(rbmq.Publisher(gateway.address, config=mq.config, **ANN))
    gateway.go_silent()
    for topic in ("a.x", "a.y", "a.y", "a.x"):
        pub.publish(topic, bytes(size))
    gateway.go_down()
    mq.restart(config=config_of(ann={"publish": ["a.y"]}))
    gateway.is_open = True
    await_reconnect(pub)
    with pytest.raises(rbmq.NotAuthorized, match=r"may not publish on 'a\.x'"):
        pub.publish("a.x", b"")
    with pytest.raises(rbmq.NotAuthorized, match="dropped 2 unsent messages"):
        getattr(pub, end)(WAIT)
    assert mq.broker.stats()["logs"][0]["next_offset"] == 2


def test_a_token_that_a_restart_revokes_ends_the_client(mq, config_of, tmp_path):
    sub = mq.subscriber("a.x", **ANN)
    config = config_of()
    (tmp_path / "ann.token").write_text("new")
    mq.restart(config=config)
    with pytest.raises(rbmq.NotAuthorized, match="no user with this token"):
        sub.receive(WAIT)
    assert mq.broker.stats()["refused"]["token"] == 1


def test_a_pattern_lies_within_a_permission_just_when_all_its_topics_do():
    def spell(tokens, lengths):
        return [".".join(each) for n in lengths for each in itertools.product(tokens, repeat=n)]

    patterns = [*spell("a*", [1, 2, 3]), "b", "b.*", ">", *(f"{p}.>" for p in spell("a*", [1, 2]))]
    topics = spell("abc", [1, 2, 3, 4])
    matched = {each: {topic for topic in topics if overlap(topic, each)} for each in patterns}
    for permitted in itertools.combinations_with_replacement(patterns, 3):
        allowed = set().union(*(matched[each] for each in permitted))
        for pattern in patterns:
            assert lies_within(pattern, permitted) == (matched[pattern] <= allowed)


@pytest.mark.parametrize("log", [None, "a"])
def test_no_wildcard_reaches_past_a_permission(mq, log):
    sub = mq.subscriber("a.*", "a.x", log=log, **AMY)
    for pattern in (">", "*.x", "a.>", "a.*.*", "a", "b.x"):
        with pytest.raises(rbmq.NotAuthorized, match=r"'amy' may not subscribe .*covers 'a\.\*'"):
            sub.subscribe(pattern, where="n IS NULL")
        with pytest.raises(rbmq.NotAuthorized):
            mq.subscriber(pattern, log=log, group=None if log else "g", **AMY)
    pub = mq.publisher(**ROOT)
    for topic in ("b.x", "a.x.deep", "a.x"):
        pub.publish(topic, b"")
    assert sub.receive(WAIT).topic == "a.x"


def test_a_user_learns_nothing_of_a_log_that_it_may_not_read(mq, own):
    with pytest.raises(rbmq.NotAuthorized, match="may not read the log 'b'"):
        mq.subscriber(log="b", consumer="c", **ANN)
    with pytest.raises(rbmq.LogError, match=r"there is no log 'bb'; choose from a$"):
        mq.subscriber("a.x", log="bb", **ANN)
    extents = own(LogOffsets(mq.address, config=mq.config, **ANN)).extents()
    assert [each["name"] for each in extents] == ["a"]


def test_a_consumer_is_its_first_users_through_a_restart_and_an_admins_visit(mq):
    mq.publisher(**ANN).publish_many("a.x", [b"0", b"1", b"2"])
    reader = mq.subscriber("a.x", log="a", start="earliest", consumer="c", **ANN)
    reader.commit(reader.receive(WAIT))
    with pytest.raises(rbmq.NotAuthorized, match="'c' belongs to another user"):
        mq.subscriber("a.x", log="a", consumer="c", **AMY)
    reader.commit(0)
    with mq.subscriber("a.x", log="a", consumer="c", **ROOT) as visitor:
        visitor.commit(1)
    mq.restart()
    with pytest.raises(rbmq.NotAuthorized):
        mq.subscriber("a.x", log="a", consumer="c", **AMY)
    assert mq.subscriber("a.x", log="a", consumer="c", **ANN).receive(WAIT).offset == 2


def test_a_group_is_its_first_users_and_takes_only_what_that_may_read(mq):
    mq.publisher(**ANN).publish("a.x", b"0")
    for user, pattern in [(BOB, "a.x"), (AMY, "a.>")]:
        with pytest.raises(rbmq.NotAuthorized):
            mq.worker(pattern, log="a", **user)
    mq.worker("a.x", log="a", **ANN).close()
    mq.worker("a.x", log="a", **ROOT).close()
    mq.restart()
    with pytest.raises(rbmq.NotAuthorized, match="belongs to another user"):
        mq.worker("a.x", log="a", **AMY)
    assert mq.worker("a.x", log="a", **ANN).receive(WAIT).attempt == 1


@pytest.mark.parametrize("call", ["dead_jobs", "redrive", "purge_dead", "delete_group"])
def test_only_an_admin_manages_a_group(mq, own, call):
    mq.worker("a.x", log="a", **ANN)
    with pytest.raises(rbmq.NotAuthorized, match="'ann' is no admin"):
        getattr(own(rbmq.Admin(mq.address, config=mq.config, **ANN)), call)("a", "g")


def test_only_an_admin_administers_and_that_alone_allows_no_message(mq, own, config_of, tmp_path):
    mq.restart(config=config_of(idle={"admin": True}))
    admin = own(rbmq.Admin(mq.address, config=mq.config, **ANN))
    for call in (
        admin.stats,
        admin.logs,
        lambda: admin.create_log("c", ["c"]),
        lambda: admin.update_log("a", max_age=1),
        lambda: admin.reset_consumer("a", "c", 0),
        lambda: admin.delete_consumer("a", "c"),
        lambda: admin.backup(tmp_path / "backup"),
        lambda: admin.delete_log("a"),
    ):
        with pytest.raises(rbmq.NotAuthorized, match="'ann' is no admin"):
            call()
    admin = own(rbmq.Admin(mq.address, config=mq.config, **IDLE))
    assert [log["name"] for log in admin.logs()] == ["a", "b"]
    assert admin.stats()["refused"]["permission"] == 8
    with pytest.raises(rbmq.NotAuthorized):
        mq.subscriber("a.x", **IDLE)


def test_only_an_admin_has_a_place_in_a_broker_that_is_full(listen, make_config, own, tmp_path):
    config = make_config(broker={"max_connections": 1, **user_keys(tmp_path, **USERS)})
    mq = Logged(listen, config, own, None)
    mq.publisher(**ANN)
    with pytest.raises(rbmq.ConnectionLost, match="its limit"):
        rbmq.Admin(mq.address, config=config, timeout=0, **ANN)
    stats = own(rbmq.Admin(mq.address, config=config, **ROOT)).stats()
    assert (stats["connections"], stats["refused"]["max_connections"]) == (2, 1)


def test_stages_and_batch_ids_are_each_users_own(mq):
    def stage(user, topic):
        with StagePublisher(mq.address, WRITER, config=mq.config, **user) as pub:
            pub.publish(topic, topic)
        return Staged(pub.stage, 1, topic)

    def commit(user, batch, staged):
        with Committer(mq.address, WAIT, config=mq.config, **user) as committer:
            return committer.commit(WRITER, id_of("run"), batch, [staged])

    anns, bobs = stage(ANN, "a.ann"), stage(BOB, "b.bob")
    with pytest.raises(rbmq.NotAuthorized, match=r"may not publish on 'a\.ann'"):
        commit(BOB, 1, anns)
    with pytest.raises(rbmq.LogError, match="no longer staged"):
        commit(AMY, 1, anns)
    with pytest.raises(rbmq.NotAuthorized, match="may publish on no topic"):
        stage(IDLE, "a.x")
    assert commit(BOB, 9, bobs)
    assert commit(ANN, 1, anns)
    assert [log["next_offset"] for log in mq.broker.stats()["logs"]] == [1, 1]


def test_a_reply_needs_no_permission_but_that_to_hear_the_request(mq, config_of):
    mq.restart(config=config_of(idle={"subscribe": ["b.*"]}, bob={"publish": ["b.*"]}))
    service = mq.subscriber("b.x", **IDLE)
    asking = background(mq.publisher(**BOB).request, "b.x", b"?", timeout=WAIT)
    service.receive(WAIT).reply(b"!")
    assert asking.result(WAIT).data == b"!"


@pytest.mark.tcp_only
def test_a_subscriber_cannot_answer_a_request_that_it_may_not_hear(mq, raw):
    service, pub = mq.subscriber("b.x", **BOB), mq.publisher(**ROOT)
    witness = raw("subscriber", BOB)
    assert ask(witness, op="subscribe", pattern="b.x")["op"] == "ok"
    asking = background(pub.request, "b.x", b"?", timeout=WAIT)
    request = service.receive(WAIT)
    envelope = struct.unpack_from("<QQ", witness.expect(Kind.DATA).body, 8)
    forger = raw("subscriber", AMY)
    open_raw(forger)
    forged = [record(t, b"", b"forged", REPLY, envelope) for t in (b"a.x", b"b.x")]
    forger.send(data(BID, b"".join(forged)))
    assert "outside the permission" in forger.expect_rejection()
    request.reply(b"true")
    assert asking.result(WAIT).data == b"true"


@pytest.mark.tcp_only
def test_taking_a_requesters_address_brings_none_of_its_replies(mq, raw):
    service, asker = mq.subscriber("b.x", **BOB), raw("publisher", BOB, reply_to=ADDRESS)
    open_raw(asker)
    asker.send(data(BID, record(b"b.x", kind=REQUEST)))
    request = service.receive(WAIT)
    asker.close()
    until(lambda: not mq.names("publishers"))
    raw("publisher", AMY, reply_to=ADDRESS)
    request.reply(b"for bob")
    until(lambda: mq.broker.stats()["unmatched"] == 1)
    assert mq.broker.stats()["messages_out"] == 1


@pytest.mark.tcp_only
def test_a_connection_has_one_guess_and_can_do_nothing_before_it(mq, own):
    peer = own(RawPeer.dial(mq.address)).greet()
    for fields in ({"op": "query", "what": "stats"}, {"op": "more"}, {"op": "read"}):
        assert "has not said hello" in ask(peer, **fields)["message"]
    assert say_hello(peer, "admin", token="guess")["error"] == "NotAuthorized"
    peer.expect(Kind.BYE)


def test_a_long_permission_reaches_its_client_whole(mq, config_of):
    patterns = [f"a.{'x' * 50}.{number}" for number in range(1000)]
    mq.restart(config=config_of(ann={"publish": patterns}))
    pub = mq.publisher(**ANN)
    pub.publish(patterns[-1], b"")
    pub.flush(WAIT)
    with pytest.raises(rbmq.NotAuthorized, match="and 995 more"):
        pub.publish("a.x", b"")


@pytest.mark.tcp_only
def test_a_token_is_the_same_however_its_file_was_saved(mq, tmp_path):
    (tmp_path / "ann.token").write_bytes(codecs.BOM_UTF8 + " pass wörd \r\n\r\n".encode())
    pub = mq.publisher(**BOB)
    mq.restart()
    await_reconnect(pub)
    for typed in ("pass wörd", (tmp_path / "ann.token").read_text()):
        mq.subscriber("a.x", token=typed)
    assert [each["user"] for each in mq.broker.stats()["subscribers"]] == ["ann", "ann"]


@pytest.mark.parametrize(
    ("content", "settings", "complaint"),
    [
        (b"\n", {}, "the token is empty"),
        (b"one\ntwo\nthree", {}, "more than two lines"),
        ("token".encode("utf-16"), {}, "not UTF-8"),
        (b"x" * 513, {}, "longer than 512"),
        (b"first", {}, "that of the user 'one' too"),
        (b"x", {"token_file": None}, "no token_file"),
        (b"x", {"token_file": "/nonexistent"}, "cannot read /nonexistent"),
        (b"x", {"publish": ["a.>.b"]}, "'>' before its last"),
        (b"x", {"subscribe": list(map(str, range(1001)))}, "at most 1,000 patterns"),
    ],
)
def test_a_mistake_in_a_user_stops_the_broker(tmp_path, content, settings, complaint):
    (tmp_path / "1").write_bytes(b"first")
    (tmp_path / "2").write_bytes(content)
    users = {
        "one": {"token_file": tmp_path / "1"},
        "two": {"token_file": tmp_path / "2"} | settings,
    }
    with pytest.raises(rbmq.ConfigError, match=f"broker.users.two: .*{complaint}"):
        rbmq.Broker("127.0.0.1:0", config=rbmq.Config(broker={"users": users}))


def test_a_broker_without_users_ignores_a_token():
    with (
        rbmq.Broker("127.0.0.1:0", config=rbmq.Config()) as broker,
        rbmq.Admin(broker.address, config=rbmq.Config(), token="any") as admin,
    ):
        assert admin.stats()["connections"] == 1


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "tcp://0.0.0.0"])
def test_a_broker_without_users_refuses_to_listen_beyond_loopback(tmp_path, host):
    config = rbmq.Config(broker={"data_dir": tmp_path})
    with pytest.raises(rbmq.ConfigError, match=r"\[broker\.users\].*anonymous = true.*--anonymous"):
        rbmq.Broker(f"{host}:0", config=config)
    rbmq.Broker("127.0.0.1:0", config=config).close()  # The refused one has let go of the folder.


def test_anonymous_admits_nobody_without_a_token_once_there_are_users(tmp_path):
    (tmp_path / "token").write_text("x")
    users = {"u": {"token_file": tmp_path / "token"}}
    config = rbmq.Config(broker={"anonymous": True, "users": users})
    with rbmq.Broker("127.0.0.1:0", config=config) as broker, pytest.raises(rbmq.NotAuthorized):
        rbmq.Publisher(broker.address, config=config)


def test_the_broker_warns_of_each_way_in_which_it_is_exposed(tmp_path, authority, caplog):
    def warnings(address, **settings):
        caplog.clear()
        rbmq.Broker(address, config=rbmq.Config(**settings)).close()
        return caplog.text

    (tmp_path / "token").write_text("x")
    locked = {"users": {"u": {"token_file": tmp_path / "token"}}}
    tls = authority.issue("127.0.0.1")
    assert warnings("127.0.0.1:0") == warnings("shm://0.0.0.0:0") == ""
    assert warnings("0.0.0.0:0", broker={"anonymous": True}) == ""
    assert "it is not encrypted" in warnings("0.0.0.0:0", broker=locked)
    assert warnings("0.0.0.0:0", tls=tls, broker=locked) == ""
    mixed = warnings("127.0.0.1:0", tls=tls, broker={"transports": ["tcp", "shm"]})
    assert "the shm listener on 127.0.0.1" in mixed
    assert mixed.count("not encrypted") == 1
