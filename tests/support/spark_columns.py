"""Rows, and the message that either Spark sink makes of each."""

from typing import NamedTuple

from tests.support.spark_format import setting


class Case(NamedTuple):
    columns: str
    data: bytes
    headers: dict
    header_columns: tuple = ()
    topic: str | None = None
    case_sensitive: bool = False


CASES = {
    "names in another case": Case(
        """'hello' AS VALUE, 't' AS Topic, 1 AS n, 2 AS KEY, '{"x":1.0}' AS Headers""",
        b"hello",
        {"N": 1, "key": 2, "x": 1.0},
        header_columns=("N",),
    ),
    "a case-sensitive session": Case(
        "1 AS VALUE, 't' AS topic", b'{"VALUE":1}', {}, case_sensitive=True
    ),
    "a row of Kafka's source": Case(
        "X'FF' AS key, X'00' AS value, 't' AS topic, 0 AS partition, "
        "map_entries(map('a', X'01', 'none', NULL)) AS headers",
        b"\x00",
        {"key": b"\xff", "a": b"\x01"},
    ),
    "a map, and a date for a key": Case(
        "'v' AS value, 't' AS topic, map('n', 1) AS headers, DATE '2013-02-03' AS key",
        b"v",
        {"key": "2013-02-03", "n": 1},
    ),
    "a JSON payload has every column that is not its topic": Case(
        "1 AS key, 'a' AS headers, 'b' AS topic",
        b'{"key":1,"headers":"a","topic":"b"}',
        {},
        topic="t",
    ),
}


def check_case(spark, name, write, arrived):
    case = CASES[name]
    with setting(spark, "spark.sql.caseSensitive", str(case.case_sensitive)):
        write(spark.sql(f"SELECT {case.columns}"), case.topic, case.header_columns)
    assert [(m.topic, m.data, repr(m.headers)) for m in arrived()] == [
        ("t", case.data, repr(case.headers))
    ]
