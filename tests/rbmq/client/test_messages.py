"""Publishing and receiving."""

import array
import contextlib
import itertools
import struct

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rbmq
from tests.support.brokers import (
    LIMIT,
    SMALL_BUFFER,
    expect_numbered,
    numbered,
    publish_numbered,
    receive_until,
)
from tests.support.waiting import BRIEF, WAIT, background, blocked


def nothing_was_sent(pub, sub):
    pub.publish("end", b"")
    return receive_until(sub, "end") == []


@pytest.mark.every_transport
def test_a_message_arrives_without_a_flush(pub, sub):
    receiving = blocked(sub.receive)
    pub.publish("flights.JFK.B6", b"on time", headers={"dep_delay": 75})
    message = receiving.result(WAIT)
    assert isinstance(message, rbmq.Message)
    assert (message.topic, message.data) == ("flights.JFK.B6", b"on time")
    assert message.headers == {"dep_delay": 75}


def test_arguments_may_be_given_by_name(pub, sub):
    pub.publish(topic="t", data=b"one", headers=None, timeout=WAIT)
    pub.publish_many(topic="t", payloads=[b"two"], headers=None, timeout=WAIT)
    assert [sub.receive(WAIT).data, sub.receive(timeout=WAIT).data] == [b"one", b"two"]


@pytest.mark.parametrize(
    ("payload", "expected"),
    [
        (b"", b""),
        ("Zürich ✈\0", "Zürich ✈\0".encode()),
        (bytearray(b"abc"), b"abc"),
        (memoryview(b"..abc")[2:], b"abc"),
        (array.array("H", [257, 514]), b"\1\1\2\2"),
        (np.full((2, 2), 257, np.uint16), b"\1" * 8),
        (pa.py_buffer(b"abc"), b"abc"),
    ],
    ids=["empty", "str", "bytearray", "memoryview", "array", "numpy", "arrow"],
)
def test_any_contiguous_payload_arrives_as_bytes(pub, sub, payload, expected):
    pub.publish("t", payload)
    pub.publish_many("t", [payload])
    for _ in range(2):
        data = sub.receive(timeout=WAIT).data
        assert (type(data), data) == (bytes, expected)


@pytest.mark.parametrize(
    "payload", [5, None, {"a": 1}, [b"x"], np.arange(8)[::2], "\ud800"], ids=ascii
)
def test_other_payloads_are_refused_and_never_pickled(pub, sub, payload):
    with pytest.raises((TypeError, ValueError, BufferError)):
        pub.publish("t", payload)
    assert nothing_was_sent(pub, sub)


def test_a_payload_is_copied_before_publish_returns(pub, sub):
    payload = bytearray(b"before")
    pub.publish("t", payload)
    payload[:] = b"after, and longer"
    assert sub.receive(timeout=WAIT).data == b"before"


@pytest.mark.every_transport
def test_a_message_outlives_its_place_in_the_buffer_and_its_subscriber(pub, sub):
    pub.publish("kept", b"data", {"key": "value"})
    message = sub.receive(timeout=WAIT)
    for number in range(200):
        publish_numbered(pub, [number])
        expect_numbered(sub, [number])
    sub.close()
    assert (message.topic, message.data, message.headers) == ("kept", b"data", {"key": "value"})


def test_no_headers_is_an_empty_dict_of_the_messages_own(pub, sub):
    for headers in (None, {}, None):
        pub.publish("t", b"", headers)
        received = sub.receive(timeout=WAIT).headers
        assert received == {}
        received["added"] = "by the reader"


def exactly(headers):
    """Tells True from 1 from 1.0, and 0.0 from -0.0, and finds NaN equal to itself."""
    return {
        key: (type(value), struct.pack("d", value) if isinstance(value, float) else value)
        for key, value in headers.items()
    }


HEADER_VALUES = (
    st.text() | st.binary() | st.integers(-(2**63), 2**63 - 1) | st.floats() | st.booleans()
)


def test_headers_keep_their_values_and_types(pub, sub):
    @given(st.dictionaries(st.text(min_size=1, max_size=30), HEADER_VALUES), st.binary())
    def check(headers, data):
        pub.publish("t", data, headers)
        message = sub.receive(timeout=WAIT)
        assert (exactly(message.headers), message.data) == (exactly(headers), data)

    check()


def test_headers_at_the_edges_of_their_types_survive(pub, sub):
    values = [-(2**63), 2**63 - 1, 0, False, True, -0.0, float("inf"), "", b"", "é" * 1000]
    headers = {f"key {index}": value for index, value in enumerate(values)}
    pub.publish("t", b"", headers)
    assert exactly(sub.receive(timeout=WAIT).headers) == exactly(headers)


@pytest.mark.parametrize("value", [None, [1], {"a": 1}, 1j, 2**63, -(2**63) - 1], ids=repr)
def test_a_value_that_no_header_can_hold_is_refused_by_its_key(pub, sub, value):
    with pytest.raises((TypeError, ValueError), match="culprit"):
        pub.publish("t", b"", {"fine": 1, "culprit": value})
    assert nothing_was_sent(pub, sub)


@pytest.mark.parametrize("headers", [{1: "x"}, {b"key": "x"}, [("a", 1)], "a=1"], ids=repr)
def test_headers_must_map_strings(pub, sub, headers):
    with pytest.raises(TypeError):
        pub.publish("t", b"", headers)
    assert nothing_was_sent(pub, sub)


@pytest.mark.parametrize(
    "headers",
    [{"k" * 70_000: 1}, {"key": bytes(70_000)}, {str(key): key for key in range(70_000)}],
    ids=["key", "value", "count"],
)
def test_oversize_headers_are_refused(pub, sub, headers):
    with pytest.raises(ValueError, match=r"\d"):
        pub.publish("t", b"", headers)
    assert nothing_was_sent(pub, sub)


def test_an_oversize_message_names_the_way_out_and_harms_nothing(limited):
    sub, pub = limited.subscriber(">"), limited.publisher()
    with pytest.raises(rbmq.MessageTooLarge, match="max_message_size"):
        pub.publish("t", bytes(LIMIT + 1))
    assert nothing_was_sent(pub, sub)


@pytest.mark.every_transport
def test_every_size_near_that_of_the_buffer_and_up_to_the_limit_arrives(limited):
    sub, pub = limited.subscriber(">"), limited.publisher()
    for size in [*range(SMALL_BUFFER - 40, SMALL_BUFFER + 10), *range(LIMIT - 9, LIMIT + 1)]:
        payload = bytes([size % 256]) * size
        pub.publish("t", payload, timeout=WAIT)
        assert sub.receive(timeout=WAIT).data == payload


@pytest.mark.parametrize("timeout", [0, BRIEF])
@pytest.mark.parametrize("form", ["receive", "receive_many", "receive_arrow"])
def test_a_receive_that_times_out_leaves_the_subscriber_usable(pub, sub, form, timeout):
    with pytest.raises(TimeoutError):
        getattr(sub, form)(timeout=timeout)
    publish_numbered(pub, [1])
    expect_numbered(sub, [1])


def test_polling_with_timeout_zero_sees_messages(pub, sub):
    def poll():
        while True:
            with contextlib.suppress(TimeoutError):
                return sub.receive(timeout=0).data

    polling = background(poll)
    pub.publish("t", b"polled", timeout=0)
    assert polling.result(WAIT) == b"polled"


@pytest.mark.parametrize("timeout", [-1, float("nan"), "1"])
def test_a_meaningless_timeout_is_refused(sub, timeout):
    assert isinstance(background(sub.receive, timeout).exception(WAIT), TypeError | ValueError)


@pytest.mark.parametrize("container", [list, tuple, iter, lambda items: (item for item in items)])
def test_publish_many_takes_any_iterable_and_gives_each_message_the_headers(pub, sub, container):
    payloads = [numbered(number) for number in range(500)]
    publishing = background(pub.publish_many, "t", container(payloads), {"batch": 1})
    messages = [sub.receive(timeout=WAIT) for _ in payloads]
    publishing.result(WAIT)
    assert [message.data for message in messages] == payloads
    assert all(message.headers == {"batch": 1} for message in messages)


def test_publish_many_of_nothing_sends_nothing(pub, sub):
    pub.publish_many("t", [])
    assert nothing_was_sent(pub, sub)


@pytest.mark.parametrize("payload", ["text", b"bytes"])
def test_publish_many_refuses_a_single_payload(pub, sub, payload):
    with pytest.raises(TypeError):
        pub.publish_many("t", payload)
    assert nothing_was_sent(pub, sub)


def test_publish_many_sends_what_a_slow_generator_has_yielded(pub, sub):
    def converse():
        for number in range(3):
            yield numbered(number)
            expect_numbered(sub, [number])

    pub.publish_many("t", converse())


def test_the_generator_of_publish_many_may_use_the_publisher(pub, sub):
    def interleave():
        for number in range(0, 10, 2):
            pub.publish("other", numbered(number), {"inner": True})
            yield numbered(number + 1)

    pub.publish_many("t", interleave(), {"outer": 1.5})
    messages = [sub.receive(timeout=WAIT) for _ in range(10)]
    assert [message.data for message in messages] == list(map(numbered, range(10)))
    assert [(message.topic, message.headers) for message in messages] == [
        ("other", {"inner": True}),
        ("t", {"outer": 1.5}),
    ] * 5


def test_a_batch_that_meets_an_oversize_message_tells_the_prefix_it_sent(limited):
    sub, pub = limited.subscriber(">"), limited.publisher()
    with pytest.raises(rbmq.MessageTooLarge) as caught:
        pub.publish_many("t", [numbered(0), numbered(1), bytes(LIMIT + 1), numbered(2)])
    expect_numbered(sub, range(caught.value.sent))
    assert nothing_was_sent(pub, sub)


def test_receive_many_waits_for_one_message_and_no_more(pub, sub):
    receiving = blocked(sub.receive_many, 100)
    pub.publish("t", b"only")
    assert [message.data for message in receiving.result(WAIT)] == [b"only"]


@pytest.mark.parametrize("limit", [None, 1, 7])
def test_receive_many_takes_what_is_there_up_to_its_limit(pub, sub, limit):
    pub.publish_many("t", [numbered(number, 8) for number in range(200)])
    pub.flush(timeout=WAIT)
    sub.subscribe("u")  # Its answer follows the messages.
    batches = []
    while sum(map(len, batches)) < 200:
        batches.append(sub.receive_many(limit, timeout=WAIT))
    assert {type(batch) for batch in batches} == {list}
    assert list(map(len, batches)) == {None: [200], 1: [1] * 200, 7: [7] * 28 + [4]}[limit]
    received = [message.data for batch in batches for message in batch]
    assert received == [numbered(number, 8) for number in range(200)]


@pytest.mark.parametrize("form", ["receive_many", "receive_arrow"])
@pytest.mark.parametrize("limit", [0, -1])
def test_max_messages_must_be_positive(sub, form, limit):
    with pytest.raises(ValueError, match="max_messages"):
        getattr(sub, form)(limit, timeout=0)


def test_all_forms_of_receive_share_one_inbox(pub, sub):
    forms = [
        lambda: [sub.receive(timeout=WAIT).data],
        lambda: [next(iter(sub)).data],
        lambda: [message.data for message in sub.receive_many(3, timeout=WAIT)],
        lambda: sub.receive_arrow(3, timeout=WAIT)["value"].to_pylist(),
    ]
    publishing = background(publish_numbered, pub, range(1000))
    received = []
    for form in itertools.cycle(forms):
        received += form()
        if len(received) >= 1000:
            break
    publishing.result(WAIT)
    assert received == list(map(numbered, range(1000)))
