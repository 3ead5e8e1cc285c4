"""How rows become messages."""

import json

import pytest
from pyspark.errors import PythonException
from pyspark.sql import functions

import rbmq
from spark_connector import RBMQWriter
from tests.support.spark_columns import CASES, check_case


def test_a_string_value_goes_as_utf8_to_the_topic_of_its_row(spark, broker, arrived):
    df = spark.sql("VALUES ('a.b', 'Zürich ✈'), ('ü', '') AS t(topic, value)")
    RBMQWriter(broker.address).write(df)
    assert sorted((m.topic, m.data, m.headers) for m in arrived()) == [
        ("a.b", "Zürich ✈".encode(), {}),
        ("ü", b"", {}),
    ]


def test_a_binary_value_goes_unchanged_and_other_columns_stay_behind(spark, broker, arrived):
    df = spark.sql("SELECT X'00FF80' AS value, CAST('t' AS binary) AS topic, array(1) AS other")
    RBMQWriter(broker.address).write(df)
    assert [(m.topic, m.data) for m in arrived()] == [("t", b"\x00\xff\x80")]


def test_a_given_topic_overrides_the_column(spark, broker, arrived):
    df = spark.sql("SELECT 'x' AS value, 7 AS topic")
    RBMQWriter(broker.address, "given", header_columns=["topic", "value"]).write(df)
    assert [(m.topic, m.headers) for m in arrived()] == [("given", {"topic": 7, "value": "x"})]


def test_without_a_value_the_row_goes_as_json_with_microseconds_less_its_topic(
    spark, broker, arrived
):
    df = spark.sql("""
        SELECT 't' AS topic, 1 AS n, named_struct('list', array(1.5D)) AS nested, NULL AS nothing,
            TIMESTAMP '2013-01-01 10:00:00.123456Z' AS zoned,
            TIMESTAMP_NTZ '2013-01-01 10:00:00.000001' AS wall
    """)
    RBMQWriter(broker.address).write(df)
    assert [json.loads(m.data) for m in arrived()] == [
        {
            "n": 1,
            "nested": {"list": [1.5]},
            "zoned": "2013-01-01T05:00:00.123456-05:00",
            "wall": "2013-01-01T10:00:00.000001",
        }
    ]


def test_headers_keep_their_types_and_times_become_iso_strings(spark, broker, arrived):
    cases = [
        ("'text'", "text"),
        ("CAST('ab' AS varchar(5))", "ab"),
        ("X'00FF'", b"\x00\xff"),
        ("-1Y", -1),
        ("300S", 300),
        ("70000", 70000),
        ("9223372036854775807L", 2**63 - 1),
        ("1.5F", 1.5),
        ("0.1D", 0.1),
        ("true", True),
        ("DATE '2013-02-03'", "2013-02-03"),
        ("TIMESTAMP '2013-07-01 12:00:00.000001Z'", "2013-07-01T08:00:00.000001-04:00"),
        # The clocks of the session's zone skipped this half hour.
        ("TIMESTAMP_NTZ '2013-03-10 02:30:00'", "2013-03-10T02:30:00.000000"),
    ]
    expected = {f"h{i}": value for i, (_, value) in enumerate(cases)}
    df = spark.range(1).selectExpr(*(sql for sql, _ in cases)).toDF(*expected)
    RBMQWriter(broker.address, "t", header_columns=expected).write(df)
    (message,) = arrived()
    assert message.headers == expected
    assert all(type(message.headers[name]) is type(value) for name, value in expected.items())


@pytest.mark.parametrize("case", CASES)
def test_each_column_plays_its_part(spark, broker, arrived, case):
    def write(df, topic, headers):
        RBMQWriter(broker.address, topic, header_columns=headers).write(df)

    check_case(spark, case, write, arrived)


def test_a_null_header_is_left_out(spark, broker, arrived):
    df = spark.sql("""
        VALUES ('1', 5, NULL, NULL), ('2', NULL, TIMESTAMP_NTZ '2013-01-01', NULL)
        AS t(value, n, time, never)
    """)
    RBMQWriter(broker.address, "t", header_columns=["n", "time", "never"]).write(df)
    assert {m.data: m.headers for m in arrived()} == {
        b"1": {"n": 5},
        b"2": {"time": "2013-01-01T00:00:00.000000"},
    }


def test_any_column_name_works_as_a_header_and_as_a_json_key(spark, broker, arrived):
    names = ["a.b", "with space", "back`tick", "`quoted`", "*", "é'\"", "x", "X", "_1", "_0"]
    row = dict(zip(names, range(len(names)), strict=True))
    df = spark.range(1).selectExpr(*map(str, row.values())).toDF(*names)
    RBMQWriter(broker.address, "t", header_columns=names).write(df)
    assert [(json.loads(m.data), m.headers) for m in arrived()] == [(row, row)]


@pytest.mark.parametrize(
    ("columns", "headers", "message"),
    [
        ("'v' AS value", [], "no column 'topic'.*give RBMQWriter a topic"),
        ("'t' AS Topics", [], "no column 'topic' .did you mean 'Topics'"),
        ("'t' AS topic, 'a' AS Value, 'b' AS VALUE", [], "more than one column 'value'"),
        ("'t' AS topic, 'v' AS value, array(1) AS key", [], "'key' is array<int>.*drop it"),
        ("'t' AS topic, 'v' AS value, 1 AS headers", [], "'headers' is int.*drop the column"),
        ("1 AS topic", [], "'topic' is int, but must be string or binary"),
        ("'t' AS topic, 1 AS value", [], "'value' is int, but must be string or binary"),
        ("'t' AS topic, 'a' AS value, 'b' AS value", [], "more than one column 'value'"),
        ("'t' AS topic, 1 AS delay", ["dealy"], "no column 'dealy' .did you mean 'delay'"),
        ("'t' AS topic, array(1) AS legs", ["legs"], "'legs' is array<int>, which cannot be"),
        ("'t' AS topic, 1.25 AS fare", ["fare"], "'fare' is decimal.3,2., which cannot be"),
    ],
)
def test_an_unfit_column_is_named_on_the_driver(spark, broker, columns, headers, message):
    with pytest.raises(ValueError, match=message) as caught:
        RBMQWriter(broker.address, header_columns=headers).write(spark.sql(f"SELECT {columns}"))
    assert isinstance(caught.value, rbmq.Error)


@pytest.mark.parametrize("column", ["value", "topic"])
def test_a_null_value_or_topic_fails_the_batch_and_is_named(spark, broker, arrived, column):
    df = spark.sql("SELECT 't' AS topic, 'v' AS value")
    writer = RBMQWriter(broker.address)
    with pytest.raises(PythonException, match=f"Error: .*'{column}'.* null"):
        writer.write(df.withColumn(column, functions.lit(None).cast("string")))
    writer.write(df)
    assert [m.data for m in arrived()] == [b"v"]
