import datetime
import decimal
import random
from types import SimpleNamespace

import pytest
from pyspark.errors import PySparkNotImplementedError, PythonException

import rbmq
from examples.alerts.rules import read_flights
from spark_connector import RBMQWriter, match
from spark_connector._match import _parallelism
from tests.support.filters import NAMES, VALUES, Judge, random_filter
from tests.support.spark_format import setting
from tests.support.waiting import WAIT, background

LATE_FLIGHTS = 26_581


def subscriptions(spark, wheres, kind="long"):
    rows = list(wheres.items() if isinstance(wheres, dict) else enumerate(wheres))
    return spark.createDataFrame(rows, f"id {kind}, where string")


def ids_by(column, result):
    return {row[column]: row.subscription_ids for row in result.collect()}


@pytest.mark.parametrize("slices", [None, 3])
def test_each_event_gets_the_ids_that_sqlite_selects(spark, own, slices):
    dice = random.Random(6)
    pools = {name: VALUES[sort] for name, sort in NAMES.items()}
    pools["n"] = [each for each in pools["n"] if isinstance(each, int)]
    pools["m"] = pools["k"] = [each for each in pools["m"] if isinstance(each, float)]
    events = [{n: dice.choice(pools[n]) for n in NAMES if dice.random() < 0.7} for _ in range(200)]
    events += events[:50]
    judge, expected, wheres = own(Judge(events)), {}, []
    while len(wheres) < 40:
        where, sql = random_filter(dice, 2)
        if len(matches := judge.matches(sql)) < 15:
            for event in matches:
                expected.setdefault(event, []).append(len(wheres))
            wheres.append(where)
    df = spark.createDataFrame(
        [(number, *map(event.get, NAMES)) for number, event in enumerate(events)],
        "number long, n long, m double, k double, s string, `t-1` string, b boolean",
    )
    result = match(df, subscriptions(spark, wheres), slices=slices)
    assert result.columns == [*df.columns, "subscription_ids"]
    rows = sorted((row.number, row.subscription_ids) for row in result.collect())
    assert rows == sorted(expected.items())
    assert 20 < len(expected) < len(events)


@pytest.mark.slow
def test_the_broker_and_match_both_find_the_late_flights(spark, broker, tmp_path):
    read_flights()[["carrier", "dep_delay"]].to_csv(tmp_path / "flights.csv", index=False)
    flights = spark.read.csv(str(tmp_path), "carrier string, dep_delay int", header=True)
    assert match(flights, subscriptions(spark, ["dep_delay > 60"])).count() == LATE_FLIGHTS
    with rbmq.Subscriber(broker.address, "flights", where="dep_delay > 60") as sub:
        late = background(lambda: [sub.receive(4 * WAIT).headers for _ in range(LATE_FLIGHTS)])
        RBMQWriter(broker.address, "flights", header_columns=["dep_delay"]).write(flights)
        assert min(headers["dep_delay"] for headers in late.result(WAIT)) == 61
    assert broker.stats()["messages_out"] == LATE_FLIGHTS


def test_rows_of_any_type_come_back_as_they_were(spark):
    when = datetime.datetime(2013, 1, 1, 5, 15)
    rows = [
        (1, [1, None], {"a": 1}, decimal.Decimal("1.50"), when.date(), when, b"\xff", "x"),
        (2, None, None, None, None, None, None, None),
    ]
    df = spark.createDataFrame(
        rows,
        "n int, tags array<int>, `a.b` map<string,int>, price decimal(5,2), day date, "
        'at timestamp, raw binary, `say "x"` string',
    )
    wheres = {
        "all": "TRUE",
        "day": "day = '2013-01-01' AND at LIKE '201%'",
        "nested": 'tags IS NOT NULL AND "a.b" IS NOT NULL',
        "never": "tags = 1 OR N = 1 OR absent = 1",
        "price": "price = 1.5",
        "quoted": '"say ""x""" = \'x\'',
    }
    result = match(df, subscriptions(spark, wheres, "string"), slices=2).orderBy("n").collect()
    assert [row[:-1] for row in result] == [tuple(row) for row in df.collect()]
    assert [row[-1] for row in result] == [["all", "day", "nested", "price", "quoted"], ["all"]]


def test_an_id_with_several_filters_is_given_once_and_no_subscriptions_match_nothing(spark):
    twice = spark.createDataFrame([(7, "id > 0"), (7, "id > 1")], "id int, where string")
    assert ids_by("id", match(spark.range(3), twice)) == {1: [7], 2: [7]}
    assert match(spark.range(3), twice.limit(0)).count() == 0


def test_the_columns_of_subscriptions_are_found_as_the_session_finds_names(spark):
    wishes = subscriptions(spark, ["id = 1"]).toDF("ID", "Where")
    assert ids_by("id", match(spark.range(3), wishes)) == {1: [0]}
    with (
        setting(spark, "spark.sql.caseSensitive", "true"),
        pytest.raises(ValueError, match="did you mean 'ID'"),
    ):
        match(spark.range(3), wishes)


def test_a_session_of_spark_connect_is_not_asked_for_its_context(spark):
    class Connect35:
        conf = spark.conf

        def __getattr__(self, name):
            raise PySparkNotImplementedError(name)

    with setting(spark, "spark.sql.shuffle.partitions", "7"):
        assert _parallelism(SimpleNamespace(sparkSession=Connect35())) == 7


def test_it_works_inside_foreach_batch(spark, tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(2):
        (tmp_path / "in" / f"{number}.csv").write_text(f"{number}\n{number + 10}\n")
    wishes, found = subscriptions(spark, ["n > 5", "n IN (1, 11)"]), {}
    stream = spark.readStream.option("maxFilesPerTrigger", 1).csv(str(tmp_path / "in"), "n int")
    with pytest.raises(ValueError, match="foreachBatch"):
        match(stream, wishes)
    writer = stream.writeStream.foreachBatch(
        lambda batch, _: found.update(ids_by("n", match(batch, wishes)))
    ).option("checkpointLocation", str(tmp_path / "checkpoint"))
    writer.trigger(availableNow=True).start().awaitTermination()
    assert found == {1: [1], 10: [0], 11: [0, 1]}


@pytest.mark.parametrize(
    ("where", "words"), [("n >", "bad filter at character 4"), (None, "its where is null")]
)
def test_a_bad_subscription_fails_the_job_and_is_named(spark, where, words):
    with pytest.raises(PythonException, match=f"subscription 'mine': {words}"):
        match(spark.range(1), subscriptions(spark, {"mine": where}, "string")).collect()


def test_mistakes_in_the_arguments_show_on_the_driver(spark):
    events, wishes = spark.range(1), subscriptions(spark, ["TRUE"])
    for arguments, words in [
        ((events, wishes.withColumnRenamed("where", "wheres")), "did you mean 'wheres'"),
        ((events, wishes.selectExpr("id", "1 AS where")), "must be string"),
        ((events, wishes.selectExpr("array(id) AS id", "where")), "a number or a string"),
        ((events.toDF("subscription_ids"), wishes), "rename or drop"),
    ]:
        with pytest.raises(ValueError, match=words):
            match(*arguments)
    with pytest.raises(ValueError, match="slices"):
        match(events, wishes, slices=0)
