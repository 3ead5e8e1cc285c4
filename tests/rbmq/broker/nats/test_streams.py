"""Logs through JetStream's API: streams, and publishing with an acknowledgement."""

import asyncio

import pytest
from nats.js.api import RetentionPolicy
from nats.js.errors import BadRequestError, NoStreamResponseError, NotFoundError

from tests.support.nats import header_text, pub
from tests.support.waiting import WAIT

API = "$JS.API"


@pytest.fixture
def js(nc):
    return nc.jetstream(timeout=WAIT)


@pytest.mark.asyncio
async def test_a_stream_is_a_log(mq, js):
    terms = {"subjects": ["t.>"], "max_age": 3600, "retention": RetentionPolicy.WORK_QUEUE}
    made = await js.add_stream(name="T", **terms)
    assert (made.config.subjects, made.config.max_age) == (["t.>"], 3600)
    assert (await js.add_stream(name="T", **terms)).config == made.config
    entry = mq.entry("T")
    assert (entry["topics"], entry["max_age"], entry["until_done"]) == (["t.>"], 3600, True)
    assert await js.find_stream_name_by_subject("t.x") == "T"
    await js.update_stream(name="T", **terms | {"subjects": ["t.>", "u"]})
    assert [each.config.subjects for each in await js.streams_info()] == [["t.>", "u"]]
    assert (await js.account_info()).streams == 1
    assert await js.delete_stream("T")
    assert mq.admin().logs() == []
    with pytest.raises(NotFoundError):
        await js.stream_info("T")


@pytest.mark.asyncio
async def test_streams_may_not_clash(js):
    await js.add_stream(name="T", subjects=["t.>"])
    with pytest.raises(BadRequestError, match="different configuration"):
        await js.add_stream(name="T", subjects=["u"])
    with pytest.raises(BadRequestError, match="overlap"):
        await js.add_stream(name="U", subjects=["t.x"])


@pytest.mark.every_transport
@pytest.mark.asyncio
async def test_a_publication_is_acknowledged_with_its_place(mq, js):
    await js.add_stream(name="t", subjects=["t"])
    acks = [await js.publish("t", bytes(size), headers={"A": "b"}) for size in (1, 200_000)]
    assert [(ack.stream, ack.seq) for ack in acks] == [("t", 1), ("t", 2)]
    assert [(len(m.data), m.headers) for m in mq.messages()] == [
        (1, {"A": "b"}),
        (200_000, {"A": "b"}),
    ]
    state = (await js.stream_info("t")).state
    assert (state.messages, state.first_seq, state.last_seq) == (2, 1, 2)
    with pytest.raises(NoStreamResponseError):
        await js.publish("elsewhere", b"")


@pytest.mark.asyncio
async def test_many_publications_at_once_each_get_their_own(mq, js):
    await js.add_stream(name="t", subjects=["t"])
    pending = [await js.publish_async("t", b"%d" % number) for number in range(2000)]
    assert [ack.seq for ack in await asyncio.gather(*pending)] == list(range(1, 2001))
    assert mq.payloads() == [b"%d" % number for number in range(2000)]


def publish_with_id(talker, id):
    answer = talker.ask("t", id.encode(), header_text(f"Nats-Msg-Id: {id}"))
    return answer["seq"], answer.get("duplicate", False)


def test_a_message_id_is_stored_once_even_across_a_restart(mq):
    mq.admin().create_log("t", ["t"])
    talker = mq.talker()
    answers = [publish_with_id(talker, id) for id in "aba"]
    assert answers == [(1, False), (2, False), (1, True)]
    talker.close()
    mq.restart()
    talker = mq.talker()
    assert [publish_with_id(talker, id) for id in "bc"] == [(2, True), (3, False)]
    assert mq.payloads() == [b"a", b"b", b"c"]


def test_duplicates_within_one_burst_are_found(mq):
    mq.admin().create_log("t", ["t"])
    ids = [number // 3 for number in range(900)]
    mq.talker().sync(*(pub("t", b"%d" % id, "r", header_text(f"Nats-Msg-Id: {id}")) for id in ids))
    assert mq.payloads() == [b"%d" % id for id in range(300)]


def test_a_flush_follows_plain_messages_into_their_log(mq):
    mq.admin().create_log("t", ["t"])
    mq.talker().sync(pub("t", b"x"))
    assert mq.broker.stats()["logs"][0]["next_offset"] == 1


@pytest.mark.parametrize(
    ("header", "said"),
    [
        ("Nats-Expected-Stream: other", "expected stream does not match"),
        ("Nats-Expected-Last-Sequence: 0", "Nats-Expected-Last-Sequence is not supported"),
        ("Nats-Rollup: all", "Nats-Rollup is not supported"),
    ],
)
def test_a_header_that_cannot_be_obeyed_keeps_the_message_out(mq, header, said):
    mq.admin().create_log("t", ["t"])
    assert said in mq.talker().ask("t", b"x", header_text(header))["error"]["description"]
    assert mq.entry()["next_offset"] == 0


@pytest.mark.parametrize(
    "setting",
    [
        {"max_msgs": 10},
        {"max_msgs_per_subject": 1},
        {"max_msg_size": 10},
        {"discard": "new"},
        {"retention": "interest"},
        {"duplicate_window": 5},
        {"no_ack": True},
        {"mirror": {"name": "other"}},
        {"republish": {"dest": "x"}},
        {"of_a_later_release": 1},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_stream_setting_that_would_not_be_kept_to_is_refused_by_name(mq, setting):
    error = mq.talker().ask(f"{API}.STREAM.CREATE.t", setting)["error"]
    assert error["description"].startswith(f"{next(iter(setting))} = ")
    assert mq.admin().logs() == []


@pytest.mark.parametrize(
    ("subject", "body", "said"),
    [
        ("STREAM.PURGE.t", b"", "STREAM.PURGE.t is not supported"),
        ("STREAM.MSG.GET.t", b"{}", "STREAM.MSG.GET.t is not supported"),
        ("DIRECT.GET.t", b"{}", "DIRECT.GET.t is not supported"),
        ("STREAM.CREATE.t", b"{", "invalid JSON"),
        ("STREAM.CREATE.t", b"[" * 100_000, "bad request"),
        ("STREAM.CREATE.t", b'{"subjects": "t"}', "subjects"),
        ("STREAM.CREATE.t", b'{"subjects": ["a..b"]}', "a..b"),
        ("STREAM.CREATE.t", b'{"num_replicas": 3}', "cluster"),
        ("STREAM.CREATE.t", b'{"max_age": -1}', "max_age"),
        ("STREAM.CREATE.t/u", b"{}", "name"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_any_other_request_gets_an_error_in_jetstreams_form(mq, subject, body, said):
    error = mq.talker().ask(f"{API}.{subject}", body)["error"]
    assert error.keys() == {"code", "err_code", "description"}
    assert said in error["description"]


def test_without_a_data_directory_jetstream_says_so(start):
    error = start({"data_dir": None}).talker().ask(f"{API}.INFO")["error"]
    assert (error["code"], error["err_code"]) == (503, 10076)
    assert "data_dir" in error["description"]
