import math
import shutil

import pytest
from pyspark.errors import PySparkException
from pyspark.sql import types

import spark_connector
from spark_connector import RBMQWriter
from spark_connector._format import RBMQFormat
from tests.support.spark_columns import CASES, check_case
from tests.support.spark_format import forget_commit, run_to_end, serve_events, setting

# A value of each type, in rows that differ and that have nulls at every depth.
COLUMNS = {
    "text": r"""element_at(array('', 'é😀/', 'a"b\\c', '\n\t\u001f\u007f'), int(id % 4) + 1)""",
    "bytes": "binary(repeat('ÿ', int(id)))",
    "flag": "id % 2 = 0",
    "tiny": "tinyint(id - 50)",
    "long": "-9223372036854775807 + id",
    "double": "(id % 3 - 1) * double(concat('1.25e', id % 30 - 12))",
    "random": "rand(1) * pow(10, id % 12 - 5)",
    "round": "double(concat('1e', id % 20 - 8))",
    "float": "float(id / 7)",
    "odd": "double(element_at(array('NaN', 'Inf', '-Inf', '-0.0'), int(id % 4) + 1))",
    "day": "date_add(date'2013-01-01', int(id - 50) * 999)",
    "time": "timestamp_micros(1356998400000000 + id * 1000000000001)",
    "local": "timestamp_ntz'2013-03-10 02:30:00'",
    "nothing": "NULL",
}
NOT_HEADERS = {
    "decimal": "CAST(id / 8 AS decimal(20, 10))",
    'a."b': "named_struct('n', nullif(id % 3, 0), 'at', array(timestamp'2013-07-01 08:00:00'))",
    "list": "slice(array(array(id, NULL), NULL, array()), 1, int(id % 4))",
    "map": "map('k', named_struct('n', id), 'none', NULL)",
    "numbered": "map(id, 'v')",
}


@pytest.fixture(autouse=True)
def registered(spark):
    spark_connector.register(spark)


@pytest.fixture
def events(tmp_path):
    with serve_events(tmp_path) as events:
        yield events


def seen(messages):
    return [(message.topic, message.data, repr(message.headers)) for message in messages]


@pytest.fixture(params=["America/New_York", "UTC", "GMT+5:30"])
def zone(spark, request):
    with setting(spark, "spark.sql.session.timeZone", request.param):
        yield


def test_rows_and_headers_are_the_same_bytes_as_from_the_writer(spark, broker, arrived, zone):
    df = spark.range(0, 100, 1, 1).selectExpr(
        "'t.' || id AS topic",
        *(
            f"if(id % 11 = 5, NULL, {sql}) AS `{name}`"
            for name, sql in (COLUMNS | NOT_HEADERS).items()
        ),
    )
    RBMQWriter(broker.address, header_columns=COLUMNS).write(df)
    expected = seen(arrived())
    df.write.format("rbmq").save(
        mode="append", address=broker.address, headerColumns=", ".join(COLUMNS)
    )
    assert len(expected) == 100
    for ours, theirs in zip(seen(arrived()), expected, strict=True):
        assert ours == theirs


@pytest.mark.parametrize("case", CASES)
def test_each_column_plays_its_part(spark, broker, arrived, case):
    def write(df, topic, headers):
        options = {"headerColumns": ",".join(headers)} | ({"topic": topic} if topic else {})
        df.write.format("rbmq").save(mode="append", address=broker.address, **options)

    check_case(spark, case, write, arrived)


def test_a_copy_from_the_source_has_every_header_with_its_type(
    spark, events, broker, arrived, tmp_path
):
    headers = {"raw": b"\x00\xff", "text": "AP8=", "n": 1, "x": 1.0, "nan": math.nan, "key": b""}
    events.publisher.publish_batch([("e.a", b"1", headers | {"inf": -math.inf}), ("e.b", b"2")])
    events.publisher.flush()
    source = spark.read.format("rbmq").load(**events.options)
    RBMQWriter(broker.address).write(source)
    assert seen(arrived()) == seen(events.messages())
    read = source.selectExpr(
        "inline(array(from_json(headers, 'raw binary, nan double, inf double')))"
    )
    assert tuple(read.first()) == (b"\x00\xff", None, -math.inf)

    stream = spark.readStream.format("rbmq").load(**events.options, startingOffsets="earliest")
    sink = stream.withColumn("VALUE", stream.value).writeStream.format("rbmq")
    run_to_end(sink.option("address", broker.address), tmp_path / "query")
    assert seen(arrived()) == seen(events.messages())


def test_a_stream_heeds_a_case_sensitive_session(spark, broker, arrived, tmp_path):
    (tmp_path / "line").write_text("hello")
    sink = spark.readStream.text(str(tmp_path)).toDF("VALUE").writeStream.format("rbmq")
    with setting(spark, "spark.sql.caseSensitive", "true"):
        run_to_end(sink.options(address=broker.address, topic="t"), tmp_path / "_query")
    assert seen(arrived()) == [("t", b'{"VALUE":"hello"}', "{}")]


def test_a_value_goes_as_it_is_to_the_topic_of_the_options(spark, broker, arrived):
    df = spark.sql("SELECT 'é' AS value, 'unused' AS topic, interval 1 day AS unsent")
    df.write.format("rbmq").save(mode="append", address=broker.address, topic="t")
    assert seen(arrived()) == [("t", "é".encode(), "{}")]
    with pytest.raises(PySparkException, match="cannot be overwritten"):
        df.write.format("rbmq").save(mode="overwrite", address=broker.address)


@pytest.mark.parametrize(
    ("columns", "options", "error"),
    [
        ("value string", {}, "no column 'topic'.*the option 'topic'"),
        ("value int", {"topic": "t"}, "'value' is int"),
        ("value string", {"topic": "t.*"}, "the topic 't.*'"),
        ("topic string, n decimal", {"headerColumns": "n"}, "'n' is decimal.*cannot be a header"),
        ("topic string, delay int", {"headerColumns": "dealy"}, "did you mean 'delay'"),
        ("topic string", {"headercolumn": "n"}, "did you mean 'headerColumns'"),
        ("topic string, a array<interval day>", {}, "'a' is array<interval day>.*to_json"),
        ("topic string, value string, headers int", {}, "'headers' is int"),
        ("topic string", {"exactlyOnce": "true"}, "use writeStream"),
    ],
)
def test_a_mistake_shows_before_any_task_runs(columns, options, error):
    with pytest.raises(ValueError, match=error):
        RBMQFormat({"address": "127.0.0.1:1"} | options).writer(
            types.StructType.fromDDL(columns), overwrite=False
        )


@pytest.mark.parametrize(("exactly_once", "copies"), [(True, 1), (False, 2)])
def test_a_replayed_batch_repeats_rows_unless_exactly_once(
    spark, events, tmp_path, exactly_once, copies
):
    (files := tmp_path / "files").mkdir()
    lines = spark.readStream.text(str(files)).repartition(3)
    writer = lines.writeStream.format("rbmq").queryName("lines")
    writer = writer.options(address=events.address, topic="e.a", exactlyOnce=exactly_once)
    (files / "first").write_text("a\nb\n")
    run_to_end(writer, tmp_path / "query")
    forget_commit(tmp_path / "query", 0)
    (files / "second").write_text("c\n")
    run_to_end(writer, tmp_path / "query")
    assert sorted(m.data for m in events.messages()) == [b"a"] * copies + [b"b"] * copies + [b"c"]


@pytest.mark.slow
def test_a_new_batch_under_a_committed_id_is_an_error(spark, events, tmp_path):
    (files := tmp_path / "files").mkdir()
    writer = spark.readStream.text(str(files)).writeStream.format("rbmq")
    writer = writer.options(address=events.address, topic="e.a", exactlyOnce=True)
    (files / "first").write_text("a\n")
    run_to_end(writer, tmp_path / "query")
    for name in ("offsets", "commits", "sources"):
        shutil.rmtree(tmp_path / "query" / name)
    (files / "second").write_text("b\n")
    with pytest.raises(PySparkException, match="batch 0 was planned after"):
        run_to_end(writer, tmp_path / "query")
    assert [m.data for m in events.messages()] == [b"a"]


@pytest.mark.slow
def test_more_than_2_gib_in_10_000_rows_are_published(spark, broker):
    df = spark.range(0, 10_000, 1, 1).selectExpr("repeat(string(id % 10), 220000) AS value")
    df.write.format("rbmq").save(mode="append", address=broker.address, topic="t")
    assert broker.stats()["bytes_in"] == 10_000 * 220_000
