"""The columns `headers` and `key` of `publish_arrow`."""

import json
import math

import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import rbmq
from tests.support.brokers import receive_until
from tests.support.waiting import WAIT

pytestmark = pytest.mark.tcp_only

KAFKA = pa.struct([("key", pa.string()), ("value", pa.binary())])
AWKWARD = {
    "bytes": b"\x00\xff",
    "base64": "AP8=",
    "no bytes": b"",
    "no text": "",
    '"\t:\\': b"x",
    "text": '"\t:null',
    "one": 1,
    "one.": 1.0,
    "true": True,
    "zero": -0.0,
    "large": 1e22,
    "least": -(2**63),
    "nan": math.nan,
    "inf": math.inf,
    "-inf": -math.inf,
}


def headers_of(pub, sub, columns, **options):
    table = pa.table(columns)
    pub.publish_arrow(table.append_column("value", pa.repeat("", len(table))), topic="t", **options)
    pub.publish("end", b"")
    return [message.headers for message in receive_until(sub, "end")]


def test_a_copy_has_every_header_with_its_type(pub, sub):
    values = (
        st.text() | st.binary() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats()
    )

    @given(st.lists(st.dictionaries(st.text(max_size=9), values, max_size=4), max_size=6))
    @example([AWKWARD, {}, AWKWARD, AWKWARD, {"one": 1}])
    def check(sent):
        pub.publish_batch([("t", b"x", headers) for headers in sent])
        batches = []
        while sum(map(len, batches)) < len(sent):
            batches.append(sub.receive_arrow(timeout=WAIT))
        for batch in batches:
            pub.publish_arrow(batch[:1])
            pub.publish_arrow(batch[1:])
        assert repr([sub.receive(timeout=WAIT).headers for _ in sent]) == repr(sent)

    check()


@pytest.mark.asyncio
async def test_an_asyncio_copy_has_them_too(aio):
    sub, pub = await aio.subscriber("t"), await aio.publisher()
    await pub.publish("t", b"", AWKWARD)
    await pub.publish_arrow(await sub.receive_arrow(timeout=WAIT))
    assert repr((await sub.receive(timeout=WAIT)).headers) == repr(AWKWARD)


def test_a_json_parser_reads_base64_null_and_infinities(pub, sub):
    pub.publish("t", b"", AWKWARD)
    (text,) = sub.receive_arrow(timeout=WAIT)["headers"].to_pylist()
    stand_ins = {"bytes": "AP8=", "no bytes": "", '"\t:\\': "eA==", "nan": None}
    assert repr(json.loads(text, parse_constant=pytest.fail)) == repr(AWKWARD | stand_ins)


@pytest.mark.parametrize(
    "kind", [pa.string(), pa.large_binary(), pa.dictionary(pa.int8(), pa.string())], ids=str
)
def test_json_from_elsewhere_keeps_its_text_and_omits_nulls(pub, sub, kind):
    row = {"text": "AP8=", "é": "é", "n": 1, "x": 1.0, "yes": True}
    cells = [json.dumps(row | {"none": None}, indent="\t"), None, "", "null", "{}"]
    assert repr(headers_of(pub, sub, {"headers": pa.array(cells, kind)})) == repr([row] + [{}] * 4)


@pytest.mark.parametrize(
    "kind", [pa.list_(KAFKA), pa.large_list(KAFKA), pa.map_(pa.string(), pa.binary())], ids=str
)
def test_kafkas_headers_and_key_arrive_as_bytes(pub, sub, kind):
    cells = [[("cut", b"")], [("a", b"\xff"), ("none", None), ("a", b"\xff")], None, [("b", b"")]]
    columns = {"headers": pa.array(cells, kind)[1:], "key": [b"k", b"", None]}
    assert headers_of(pub, sub, columns) == [{"a": b"\xff", "key": b"k"}, {"key": b""}, {"b": b""}]


def test_a_map_and_a_key_keep_their_types(pub, sub):
    columns = {"headers": pa.array([[("n", 7)]], pa.map_(pa.string(), pa.int8())), "key": ["k"]}
    assert headers_of(pub, sub, columns) == [{"n": 7, "key": "k"}]


def test_columns_of_nothing_add_no_headers(pub, sub):
    assert headers_of(pub, sub, {"headers": [None], "key": [None]}) == [{}]
    assert headers_of(pub, sub, {"headers": [[]]}) == [{}]


def test_a_header_column_replaces_the_header_of_its_name_unless_it_is_null(pub, sub):
    columns = {
        "headers": ['{"n":1,"key":"old","kept":2}'] * 2,
        "n": [5, None],
        "key": ["new", None],
    }
    assert headers_of(pub, sub, columns, header_columns=["n", "key"]) == [
        {"n": 5, "key": "new", "kept": 2},
        {"n": 1, "key": "old", "kept": 2},
    ]


def test_a_key_may_repeat_its_header(pub, sub):
    assert headers_of(pub, sub, {"headers": ['{"key":1}'], "key": [1]}) == [{"key": 1}]


def test_headers_named_as_a_header_column_is_one_header(pub, sub):
    assert headers_of(pub, sub, {"headers": ["a"]}, header_columns="headers") == [{"headers": "a"}]


def pairs(*cells):
    return pa.array([[], *cells], pa.list_(KAFKA))


NOT_UTF8 = pa.array([b"", b"\xff"]).view(pa.string())


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"headers": ["{}", "Host: a"]}, "row 1 of the column 'headers'.*malformed"),
        ({"headers": ["{}", "[1]"]}, "row 1 of the column 'headers'.*object"),
        ({"headers": ["{}", '{"a":[1]}']}, "'headers'.*the header 'a' is a list"),
        ({"headers": ["{}", '{"a":' + "[" * 100_000]}, "row 1 of the column 'headers'"),
        ({"headers": ["{}", f'{{"a":{2**63}}}']}, "'a' does not fit 64 bits"),
        ({"headers": ["{}", '{"a"\t:"not base64"}']}, "'a' is marked as bytes"),
        ({"headers": [b"{}", b'{"a":"\xff"}']}, "row 1 of the column 'headers'"),
        ({"headers": [1, 2]}, "'headers' has the type int64.*drop"),
        ({"headers": [["a"], ["b"]]}, "'headers' has the type list.*drop"),
        ({"headers": pairs([("a", b"1"), ("a", b"2")])}, "two different headers named 'a'"),
        ({"headers": pairs([(None, b"1")])}, "'headers' has a header with no name"),
        ({"headers": ["{}", '{"key":1}'], "key": [2, 2]}, "'key' differs.*header_columns"),
        ({"key": [[1], [2]]}, "'key' has the type list.*drop"),
        ({"key": NOT_UTF8}, "'key' .*not UTF-8.*binary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_headers_that_cannot_arrive_as_they_are_fail_before_any_row_is_sent(
    pub, sub, columns, words
):
    with pytest.raises(ValueError, match=words):
        headers_of(pub, sub, columns)
    assert headers_of(pub, sub, {"key": [1]}) == [{"key": 1}]


@pytest.mark.parametrize(
    "columns",
    [
        {"headers": ["{}", json.dumps({"a": "x" * 70_000})]},
        {"headers": pairs([("a", bytes(70_000))])},
        {"headers": pairs([("a" * 256, b"")])},
        {"headers": pairs([("a", bytes(40_000))]), "key": [bytes(40_000)] * 2},
    ],
)
def test_oversize_headers_fail_before_any_row_is_sent(pub, sub, columns):
    with pytest.raises(rbmq.MessageTooLarge):
        headers_of(pub, sub, columns)
    assert headers_of(pub, sub, {"key": [1]}) == [{"key": 1}]
