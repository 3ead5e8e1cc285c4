import base64
import json
import math
import random

import msgspec
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rbmq
from tests.support.brokers import (
    FLOOD,
    LIMIT,
    expect_numbered,
    numbered,
    receive_until,
)
from tests.support.waiting import BRIEF, WAIT, background


def published(pub, sub):
    pub.publish("end", b"")
    return [(message.topic, message.data, message.headers) for message in receive_until(sub, "end")]


def typed(rows):
    return [(*row, {key: type(value) for key, value in row[-1].items()}) for row in rows]


TEXT_TYPES = [
    pa.string(),
    pa.large_string(),
    pa.binary(),
    pa.large_binary(),
    pa.dictionary(pa.int8(), pa.string()),
]


@pytest.mark.parametrize("kind", TEXT_TYPES, ids=str)
def test_value_and_topic_may_be_of_any_string_or_binary_type(pub, sub, kind):
    columns = {"value": ["x", "", "é", "x"], "topic": ["a", "b.ü", "a", "a"]}
    pub.publish_arrow(pa.record_batch({key: pa.array(columns[key], kind) for key in columns}))
    assert published(pub, sub) == [
        ("a", b"x", {}),
        ("b.ü", b"", {}),
        ("a", "é".encode(), {}),
        ("a", b"x", {}),
    ]


def test_the_topic_argument_serves_for_every_row_and_other_columns_are_ignored(pub, sub):
    batch = pa.record_batch({"value": ["x", "y"], "other": [[1], None]})
    pub.publish_arrow(batch, topic="given")
    assert published(pub, sub) == [("given", b"x", {}), ("given", b"y", {})]


def test_an_empty_batch_sends_nothing(pub, sub):
    schema = pa.schema({"value": pa.binary(), "topic": pa.string()})
    pub.publish_arrow(pa.RecordBatch.from_pylist([], schema))
    pub.publish_arrow(schema.empty_table())
    assert published(pub, sub) == []


HEADER_TYPES = {
    **{
        pa.type_for_alias(f"int{bits}"): st.integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        for bits in (8, 16, 32, 64)
    },
    **{
        pa.type_for_alias(f"uint{bits}"): st.integers(0, 2 ** min(bits, 63) - 1)
        for bits in (8, 16, 32, 64)
    },
    **{
        pa.type_for_alias(f"float{bits}"): st.floats(width=bits, allow_nan=False)
        for bits in (16, 32, 64)
    },
    pa.bool_(): st.booleans(),
    pa.string(): st.text(),
    pa.large_string(): st.text(),
    pa.binary(): st.binary(),
    pa.large_binary(): st.binary(),
}


@st.composite
def sliced_tables(draw):
    """Tables whose chunks start anywhere within their buffers, and within a byte of a bitmap."""
    rows = draw(st.integers(0, 20))

    def column(values, kind):
        return pa.array(draw(st.lists(values, min_size=rows, max_size=rows)), kind)

    kinds = draw(st.lists(st.sampled_from(list(HEADER_TYPES)), max_size=4))
    batch = pa.record_batch(
        {
            "value": column(st.binary(), draw(st.sampled_from([pa.binary(), pa.large_binary()]))),
            "topic": column(st.sampled_from(["a", "a.b", "ü"]), draw(st.sampled_from(TEXT_TYPES))),
            **{
                f"h{index}": column(st.none() | HEADER_TYPES[kind], kind)
                for index, kind in enumerate(kinds)
            },
        }
    )
    cuts = st.integers(0, rows)
    chunks = [batch.slice(draw(cuts), draw(cuts)) for _ in range(draw(st.integers(1, 3)))]
    return chunks[0] if len(chunks) == 1 else pa.Table.from_batches(chunks)


def test_publish_arrow_equals_publishing_row_by_row(pub, sub):
    @given(sliced_tables())
    def check(table):
        names = table.schema.names[2:]
        pub.publish_arrow(table, header_columns=names)
        expected = [
            (
                row["topic"].decode() if isinstance(row["topic"], bytes) else row["topic"],
                row["value"],
                {name: row[name] for name in names if row[name] is not None},
            )
            for row in table.to_pylist()
        ]
        assert typed(published(pub, sub)) == typed(expected)

    check()


GOOD = {"value": [b"x", b"y"], "topic": ["a", "b"]}


@pytest.mark.parametrize(
    ("columns", "header_columns", "culprit"),
    [
        ({**GOOD, "value": [b"x", None]}, [], "value"),
        ({**GOOD, "topic": ["a", None]}, [], "topic"),
        ({**GOOD, "topic": pa.DictionaryArray.from_arrays([0, 1], ["a", None])}, [], "topic"),
        ({**GOOD, "value": [1, 2]}, [], "value"),
        ({**GOOD, "topic": [1, 2]}, [], "topic"),
        ({"topic": ["a"]}, [], "value"),
        ({"value": [b"x"]}, [], "topic"),
        (GOOD, ["absent"], "absent"),
        ({**GOOD, "nested": [[1], [2]]}, ["nested"], "nested"),
        ({**GOOD, "huge": pa.array([1, 2**63], pa.uint64())}, ["huge"], "huge"),
    ],
)
def test_a_bad_column_is_named_before_anything_is_sent(pub, sub, columns, header_columns, culprit):
    with pytest.raises((ValueError, TypeError), match=culprit):
        pub.publish_arrow(pa.record_batch(columns), header_columns=header_columns)
    assert published(pub, sub) == []


def test_a_null_in_a_later_chunk_is_found_before_anything_is_sent(pub, sub):
    table = pa.table({"value": pa.chunked_array([[b"x"], [b"y", None]])})
    with pytest.raises(ValueError, match="value"):
        pub.publish_arrow(table, topic="t")
    assert published(pub, sub) == []


@pytest.mark.parametrize("wrong", [GOOD, None, pa.array([b"x"])], ids=["dict", "None", "array"])
def test_only_a_batch_or_a_table_will_do(pub, wrong):
    with pytest.raises(TypeError):
        pub.publish_arrow(wrong, topic="t")


@pytest.mark.parametrize(
    ("topic", "value", "error"),
    [
        (b"a..b", b"", rbmq.InvalidTopic),
        (b"a.*", b"", rbmq.InvalidTopic),
        (b"", b"", rbmq.InvalidTopic),
        (b"\xff", b"", rbmq.InvalidTopic),
        (b"x" * 257, b"", rbmq.InvalidTopic),
        (b"t", bytes(LIMIT + 1), rbmq.MessageTooLarge),
    ],
    ids=["empty token", "wildcard", "empty", "not UTF-8", "long", "oversize"],
)
def test_a_bad_row_ends_the_batch_and_the_error_tells_the_prefix(limited, topic, value, error):
    sub, pub = limited.subscriber(">"), limited.publisher()
    batch = pa.record_batch({"topic": [b"t", topic, b"t"], "value": [b"first", value, b"last"]})
    with pytest.raises(error) as caught:
        pub.publish_arrow(batch)
    assert caught.value.sent <= 1
    assert published(pub, sub) == [("t", b"first", {})] * caught.value.sent


def test_a_table_that_times_out_resumes_from_sent(pub, sub):
    batch = pa.record_batch({"value": list(map(numbered, range(FLOOD)))})
    table = pa.Table.from_batches([batch[:10], batch[10:]])
    with pytest.raises(TimeoutError) as caught:
        pub.publish_arrow(table, topic="t", timeout=BRIEF)
    assert 10 < caught.value.sent < FLOOD
    publishing = background(pub.publish_arrow, table.slice(caught.value.sent), topic="t")
    expect_numbered(sub, range(FLOOD))
    publishing.result(WAIT)


def test_receive_arrow_has_the_five_columns(pub, sub):
    pub.publish("t", b"x")
    batch = sub.receive_arrow(timeout=WAIT)
    assert isinstance(batch, pa.RecordBatch)
    assert [(field.name, field.type) for field in batch.schema] == [
        ("topic", pa.string()),
        ("value", pa.binary()),
        ("headers", pa.string()),
        ("offset", pa.int64()),
        ("timestamp", pa.timestamp("us", "UTC")),
    ]
    assert batch.to_pylist() == [
        {"topic": "t", "value": b"x", "headers": None, "offset": None, "timestamp": None}
    ]


def refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def test_receive_arrow_gives_headers_as_json_with_bytes_in_base64(pub, sub):
    values = st.one_of(
        st.text(),
        st.binary(),
        st.booleans(),
        st.integers(-(2**63), 2**63 - 1),
        st.floats(allow_nan=False, allow_infinity=False),
    )
    headers = st.dictionaries(st.text(min_size=1, max_size=9), values, max_size=4)

    def as_json(value):
        return base64.b64encode(value).decode() if isinstance(value, bytes) else value

    @given(st.lists(st.tuples(st.sampled_from(["a", "ü.b"]), st.binary(), headers), max_size=12))
    def check(messages):
        for message in messages:
            pub.publish(*message)
        rows = []
        while len(rows) < len(messages):
            batch = sub.receive_arrow(timeout=WAIT)
            batch.validate(full=True)
            rows += batch.to_pylist()
        assert [row["headers"] is None for row in rows] == [not sent for *_, sent in messages]
        assert typed(
            (row["topic"], row["value"], json.loads(row["headers"] or "{}")) for row in rows
        ) == typed(
            (topic, data, {key: as_json(value) for key, value in sent.items()})
            for topic, data, sent in messages
        )

    check()


def headers_as_text(pub, sub, sent):
    publishing = background(pub.publish_batch, [("t", b"", headers) for headers in sent])
    texts = []
    while len(texts) < len(sent):
        texts += sub.receive_arrow(timeout=WAIT)["headers"].to_pylist()
    publishing.result(WAIT)
    return texts


def test_numbers_in_headers_have_their_shortest_json(pub, sub):
    chance = random.Random(0)
    whole = [10**power + step for power in range(19) for step in (-1, 0, 1)]
    whole += [chance.randrange(10**power) for power in range(1, 19) for _ in range(20)]
    reals = [number / 10**places for number in whole for places in range(13)]
    reals += [math.nextafter(real, way) for real in reals[:700] for way in (0, math.inf)]
    sent = [{"n": number, "minus": -number} for number in whole + reals] + [{"n": -(2**63)}]
    assert headers_as_text(pub, sub, sent) == [msgspec.json.encode(each).decode() for each in sent]


def test_a_character_is_escaped_wherever_it_is_in_a_header(pub, sub):
    characters = [*map(chr, range(130)), "€"]
    texts = [("x" * at + each).ljust(at + 4 * (at % 3)) for each in characters for at in range(18)]
    sent = [{"long": "\1" * 60_000}] + [{text: text} for text in texts]
    assert headers_as_text(pub, sub, sent) == [msgspec.json.encode(each).decode() for each in sent]


def test_floats_that_json_lacks_still_give_valid_json(pub, sub):
    pub.publish("t", b"", {"nan": float("nan"), "inf": float("-inf"), "fine": 1.5})
    (text,) = sub.receive_arrow(timeout=WAIT)["headers"].to_pylist()
    assert json.loads(text, parse_constant=refuse_constant)["fine"] == 1.5


@pytest.mark.every_transport
def test_a_received_batch_keeps_its_bytes_while_the_buffer_moves_on(pub, sub):
    values = list(map(numbered, range(FLOOD)))
    publishing = background(pub.publish_many, "t", values)
    batches = []
    while sum(map(len, batches)) < FLOOD:
        batches.append(sub.receive_arrow(20, timeout=WAIT))
    publishing.result(WAIT)
    sub.close()
    assert max(map(len, batches)) <= 20
    assert pa.Table.from_batches(batches)["value"].to_pylist() == values


@pytest.mark.every_transport
@pytest.mark.parametrize("topic", [None, "only"])
def test_a_long_slice_of_uneven_rows_arrives_whole_and_in_order(pub, sub, topic):
    rows = [{"topic": f"t{n // 700}", "value": b"%d," % n * (n % 90)} for n in range(2000)]
    batch = pa.RecordBatch.from_pylist(rows).slice(3)
    sending = background(pub.publish_arrow, batch, topic=topic)
    received = []
    while len(received) < len(batch):
        received += sub.receive_arrow(600, timeout=WAIT).select(["topic", "value"]).to_pylist()
    sending.result(WAIT)
    assert received == [{**row, "topic": topic or row["topic"]} for row in rows[3:]]


def test_a_row_too_large_for_the_topic_argument_is_found_before_anything_is_sent(limited):
    sub, pub = limited.subscriber(">"), limited.publisher()
    batch = pa.record_batch({"value": [b"fits", bytes(LIMIT + 1), b""]})
    with pytest.raises(rbmq.MessageTooLarge):
        pub.publish_arrow(batch, topic="t")
    assert published(pub, sub) == []
