"""A `Message` as a value: made, compared, copied and pickled."""

import copy
import multiprocessing
import operator
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import rbmq
from rbmq import Message
from tests.support.waiting import WAIT, background

pytestmark = pytest.mark.tcp_only

HEADERS = {"text": "é", "raw": b"\xff", "count": 1, "ratio": float("nan"), "late": True}
COPIERS = [copy.copy, copy.deepcopy, lambda message: pickle.loads(pickle.dumps(message))]
each_copier = pytest.mark.parametrize("copier", COPIERS, ids=["copy", "deepcopy", "pickle"])


@pytest.mark.parametrize("data", [b"", "é", bytearray(b"x"), np.arange(2), np.zeros(2, "M8[s]")])
@pytest.mark.parametrize("headers", [None, HEADERS, {"count": np.int8(1)}])
def test_a_made_message_is_what_a_subscriber_would_receive(pub, sub, data, headers):
    pub.publish("t", data, headers)
    received, made = sub.receive(timeout=WAIT), Message("t", data, headers=headers)
    assert (made, repr(made), type(made.data)) == (received, repr(received), bytes)
    assert (made.offset, made.timestamp, made.expects_reply) == (None, None, False)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (("a.*", b""), rbmq.InvalidTopic),
        ((b"t", b""), TypeError),
        (("t", 5), TypeError),
        (("t", b"", {"list": []}), TypeError),
    ],
)
def test_a_message_that_could_not_be_published_cannot_be_made(arguments, error):
    with pytest.raises(error):
        Message(*arguments)


def test_messages_differ_by_topic_data_and_the_values_and_types_of_headers():
    def make():
        headers = [{"n": 1}, {"n": 2}, {"n": 1.0}, {"n": True}, {"m": 1}, None]
        return [Message("u", "x"), Message("t", "y"), *(Message("t", "x", h) for h in headers)]

    assert [make().index(message) for message in make()] == list(range(8))
    assert len({*make(), *make()}) == 8
    assert Message("t", "x", {"a": 1, "b": 2}) == Message("t", "x", {"b": 2, "a": 1})
    assert Message("t", "x") != ("t", b"x", {})


def test_equal_deliveries_stay_apart_in_a_set(pub, sub):
    pub.publish_many("t", [b"job"] * 2)
    first, second = sub.receive(timeout=WAIT), sub.receive(timeout=WAIT)
    assert first == second
    in_hand = {first, second}
    first.headers["seen"] = True
    in_hand.remove(first)
    assert in_hand.pop() is second


@each_copier
def test_a_copy_owns_its_bytes_and_its_headers(mq, pub, copier):
    sub = mq.subscriber("t", copy=False)
    pub.publish("t", b"in place", HEADERS)
    message = sub.receive(timeout=WAIT)
    message.headers["added"] = None
    duplicate = copier(message)
    assert (duplicate, type(duplicate.data)) == (message, bytes)
    duplicate.headers.clear()
    assert len(message.headers) == len(HEADERS) + 1


@each_copier
def test_only_the_original_of_a_request_replies(pub, sub, copier):
    asking = background(pub.request, "t", b"?", timeout=WAIT)
    request = sub.receive(timeout=WAIT)
    assert not copier(request).expects_reply
    with pytest.raises(ValueError, match="is a copy"):
        copier(request).reply(b"from the copy")
    request.reply(b"!")
    assert asking.result(WAIT) == Message("t", b"!")


@each_copier
def test_a_copy_keeps_its_place_in_the_log(tmp_path, listen, copier):
    config = rbmq.Config(broker={"data_dir": str(tmp_path), "logs": {"all": {"topics": [">"]}}})
    with rbmq.Broker(listen, config=config) as broker:
        with rbmq.Publisher(broker.address) as pub:
            pub.publish_many("t", [b"a", b"b"])
        with rbmq.Subscriber(broker.address, ">", log="all", start=1) as reader:
            message = reader.receive(timeout=WAIT)
    assert (copier(message).offset, copier(message).timestamp) == (1, message.timestamp)


def test_a_process_pool_takes_a_message(pub, sub):
    pub.publish("t", b"job", {"raw": b"\xff"})
    handle = operator.attrgetter("topic", "data", "headers")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        handled = executor.submit(handle, sub.receive(timeout=WAIT))
        assert handled.result(WAIT) == ("t", b"job", {"raw": b"\xff"})
