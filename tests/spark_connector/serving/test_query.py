"""`serve_matches` on a local Spark."""

import random

import pytest

import rbmq
from spark_connector import Scale, serve_matches
from tests.spark_connector.serving.stand_ins import matches_by_id
from tests.support.users import token, user_keys

pytestmark = pytest.mark.tcp_only


@pytest.fixture
def serve(spark, tmp_path):
    queries = []

    def serve(mq, **options):
        options = {"events": "events", "subscriptions": "subs", "topic": "out"} | options
        options = {"checkpoint": tmp_path / "checkpoint", "config": mq.config} | options
        queries.append(serve_matches(spark, mq.address, **options))
        return queries[-1]

    yield serve
    for query in queries:
        query.stop()


def publish(mq, *delays, limit=None, **options):
    with mq.publisher(**options) as pub:
        if limit is not None:
            pub.publish("subs.me", "delay > :limit", {"limit": limit})
            pub.flush()
        for delay in delays:
            pub.publish("events.x", str(delay), {"delay": delay})


def test_a_query_goes_on_from_its_checkpoint_and_a_new_one_replays_the_same(
    mq, serve, tmp_path, caplog
):
    publish(mq, 59, 61, limit=60)
    publish(mq, 62, 91, limit=90)
    query = serve(mq, scale=Scale())
    query.processAllAvailable()
    query.stop()
    assert "scale has no effect" in caplog.text
    assert matches_by_id(mq) == {"me": [b"61", b"91"]}

    for path in (tmp_path / "checkpoint" / "commits").iterdir():
        path.unlink()
    publish(mq, 63, 92)
    serve(mq).processAllAvailable()
    assert "an earlier run committed that batch" in caplog.text
    assert matches_by_id(mq) == {"me": [b"61", b"91", b"92"]}

    serve(mq, checkpoint=str(tmp_path / "new"), placement="hash").processAllAvailable()
    assert matches_by_id(mq) == {"me": [b"61", b"91", b"92"] * 2}


@pytest.mark.slow
def test_a_user_needs_only_its_topics_and_its_token_is_shown_nowhere(
    start_broker, serve, tmp_path, capsys, caplog
):
    logs = ["events", "events.>", "subs", "subs.>"]
    everything = {"publish": [">"], "subscribe": [">"]}
    users = user_keys(tmp_path, service={"subscribe": logs, "publish": ["out.*"]}, all=everything)
    mq = start_broker(users)
    with mq.publisher(token=token("all")) as pub:
        pub.publish("subs.bad", "==")
    publish(mq, 61, limit=60, token=token("all"))
    query = serve(mq, token=token("service"))
    query.processAllAvailable()
    with mq.reader(log="out", end="latest", token=token("all")) as reader:
        assert [each.topic for each in reader] == ["out.me"]
    assert "cannot publish what is wrong" in caplog.text

    query.explain(extended=True)
    files = [path for path in (tmp_path / "checkpoint").rglob("*") if path.is_file()]
    shown = [capsys.readouterr().out, str(query.recentProgress), caplog.text]
    assert "s3cret" not in "".join(shown + [each.read_text(errors="replace") for each in files])


@pytest.mark.slow
def test_a_slice_that_is_too_large_for_a_task_goes_as_a_broadcast(spark, mq, serve, monkeypatch):
    dice, sizes, broadcast = random.Random(1), [], spark.sparkContext.broadcast
    monkeypatch.setattr(
        spark.sparkContext, "broadcast", lambda data: sizes.append(len(data)) or broadcast(data)
    )
    with mq.publisher() as pub:
        for id in range(500):
            pub.publish(f"subs.{id}", f"delay = {id} OR text = '{dice.randbytes(49_000).hex()}'")
    publish(mq, 7)
    serve(mq).processAllAvailable()
    assert matches_by_id(mq) == {"7": [b"7"]}
    assert min(sizes) > 16 << 20


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"events": "absent"}, rbmq.LogError, "has no log 'absent'; it has"),
        ({"subscriptions": "events"}, ValueError, "give each its own log"),
        ({"events": None}, TypeError, "events is the name of a log"),
        ({"topic": "events"}, rbmq.LogError, "would read what it publishes"),
        ({"topic": "subs.out"}, rbmq.LogError, "would read what it publishes"),
        ({"topic": "loop"}, rbmq.LogError, "keeps topics in 'loop-errors"),
        ({"topic": "elsewhere"}, rbmq.LogError, "no log keeps all the topics in 'elsewhere.*'"),
        ({"topic": "out.*"}, ValueError, "topic"),
        ({"checkpoint": ""}, ValueError, "checkpoint is empty"),
        ({"placement": "kmeans"}, ValueError, "'content' or 'hash'"),
        ({"scale": 4}, TypeError, "scale is a spark_connector.Scale or None"),
    ],
)
def test_a_mistake_is_refused_before_a_query_starts(
    spark, start_broker, serve, options, error, words
):
    mq = start_broker(subs={"topics": ["subs.>", "loop-errors.*"]})
    with pytest.raises(error, match=words):
        serve(mq, **options)
    assert not spark.streams.active
