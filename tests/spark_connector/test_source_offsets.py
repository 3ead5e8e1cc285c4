"""The readers, called as Spark calls them. That needs no JVM, so many cases cost little."""

import shutil
from datetime import UTC, datetime, timedelta, timezone

import pytest
from pyspark.sql.streaming.datasource import ReadAllAvailable, ReadMaxRows

import rbmq
from spark_connector._format import SCHEMA, RBMQFormat
from tests.support.logs import Logged, flush_each
from tests.support.spark_format import serve_events
from tests.support.waiting import until


class Format(RBMQFormat):
    cores = 3


@pytest.fixture
def events(tmp_path):
    with serve_events(tmp_path) as events:
        yield events


@pytest.fixture
def follow(events):
    readers = []

    def start(**options):
        readers.append(Format(events.options | options).streamReader(SCHEMA))
        return readers[-1]

    yield start
    for reader in readers:
        reader.stop()


def offsets(reader, parts):
    return [n for part in parts for rows in reader.read(part) for n in rows["offset"].to_pylist()]


def read(events, **options):
    reader = Format(events.options | options).reader(SCHEMA)
    return offsets(reader, reader.partitions())


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"subscibe": "a"}, "no option 'subscibe' for reading; did you mean 'subscribe'"),
        ({"exactlyonce": "true"}, "no option 'exactlyonce' for reading; there are address"),
        ({"address": ""}, "needs the option 'address'"),
        ({"log": ""}, "needs the option 'log'"),
        ({"subscribe": " , "}, "has no pattern"),
        ({"subscribe": "a..b"}, "the pattern 'a..b'"),
        ({"subscribe": "[a, b]"}, "'subscribe' takes a list"),
        ({"failondataloss": "no"}, "'failOnDataLoss' takes true or false, not 'no'"),
        ({"maxoffsetspertrigger": "0"}, "'maxOffsetsPerTrigger' takes a whole number"),
        ({"maxoffsetspertrigger": "1e3"}, "'maxOffsetsPerTrigger' takes a whole number"),
        ({"startingoffsets": "-1"}, "'startingOffsets' takes earliest, latest"),
        ({"startingoffsets": "2013-07-01T08:00"}, "a time with a zone"),
        ({"startingoffsets": "9999-01-01T00:00Z"}, "a time that has passed"),
        ({"startingoffsets": "latest"}, "use readStream"),
        ({"startingoffsets": '{"events": {"0": -1}}'}, "use readStream"),
        ({"endingoffsets": "earliest"}, "'endingOffsets' takes latest, an offset or a time"),
        ({"endingoffsets": '{"events": {"0": -2}}'}, "'endingOffsets' takes latest"),
        ({"endingoffsets": '{"events": {"0": -3}}'}, "'endingOffsets' takes latest"),
        ({"endingoffsets": '{"Events": {"0": 1}}'}, 'as in {"events":{"0":23}}'),
        ({"endingoffsets": '{"events": {"0": 1, "1": 1}}'}, "only for its log and the partition 0"),
        ({"endingoffsets": '{"events": 1}'}, "only for its log and the partition 0"),
        ({"startingoffsets": "2", "endingoffsets": "1"}, "is 1, which is before startingOffsets"),
        (
            {"startingoffsets": "2013-07-01T08:00Z", "endingoffsets": "2013-07-01T09:00+02:00"},
            "which is before startingOffsets",
        ),
        ({"minpartitions": "0"}, "'minPartitions' takes a whole number"),
        ({"consumer": ""}, "'consumer' is empty"),
        ({"consumer": "c"}, "consumer follows the checkpoint of a stream"),
    ],
)
def test_a_wrong_option_is_named(events, options, error):
    with pytest.raises(ValueError, match=error):
        read(events, **options)


def test_a_pattern_with_a_comma_goes_in_a_json_array(events):
    for topic in ("e.a", "e.a,b", "e.c"):
        events.add([0], topic)
    assert read(events, subscribe='["e.a,b", "e.c"]') == [1, 2]


def test_a_read_starts_at_an_offset_or_a_time(events):
    assert read(events) == read(events, startingOffsets="2013-01-01T00:00Z") == []
    events.add([0, 1])
    before = events.messages()[-1].timestamp
    until(lambda: datetime.now(UTC) > before)
    events.add([2, 3])
    time = events.messages()[2].timestamp.astimezone(timezone(timedelta(hours=-4)))
    assert read(events, startingOffsets=" Earliest ") == [0, 1, 2, 3]
    assert read(events, startingOffsets="3") == [3]
    assert read(events, startingOffsets="4") == []
    assert read(events, startingOffsets=time.isoformat()) == [2, 3]
    assert read(events, startingOffsets=datetime.now(UTC).isoformat()) == []
    with pytest.raises(rbmq.LogError, match="startingOffsets is 5, past its end"):
        read(events, startingOffsets="5")


def test_a_batch_ends_before_an_offset_or_a_time(events, follow):
    for number in range(4):
        events.add([number], "e.other" if number == 2 else "e.a")
    time = events.messages()[2].timestamp.isoformat()
    for end in ("2", '{"events": {"0": 2}}', time):
        assert read(events, endingOffsets=end) == [0, 1]
        assert read(events, endingOffsets=end, subscribe="e.a", startingOffsets="1") == [1]
    for end in ("4", " Latest", '{"events": {"0": -1}}', "9999-01-01T00:00Z"):
        assert read(events, startingOffsets='{"events": {"0": -2}}', endingOffsets=end) == [
            0,
            1,
            2,
            3,
        ]
    for start, end in [("earliest", "0"), ("0", "2013-01-01T00:00Z"), ("3", time), (time, time)]:
        assert read(events, startingOffsets=start, endingOffsets=end) == []
    with pytest.raises(rbmq.LogError, match="endingOffsets is 5, past its end, 4"):
        read(events, endingOffsets="5")
    assert read(events, endingOffsets="5", failOnDataLoss="false") == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="endingOffsets is for a batch"):
        follow(endingOffsets="latest")


def test_an_end_that_retention_has_removed_is_a_loss_only_after_a_start_that_it_has_too(events):
    events.make_again(max_size="1MiB")
    events.outgrow(10)
    for end in ("5", "2013-01-01T00:00Z"):
        assert read(events, endingOffsets=end) == []
        with pytest.raises(rbmq.LogError, match="retention has removed offsets 2 to"):
            read(events, startingOffsets="2", endingOffsets=end)


@pytest.mark.parametrize(("least", "tasks"), [(1, 1), (4, 4), (1000, 10)])
def test_min_partitions_cuts_a_small_read_down_to_one_offset_a_task(events, follow, least, tasks):
    events.add(range(10))
    options = {"minPartitions": str(least), "startingOffsets": "earliest"}
    batch, stream = Format(events.options | options).reader(SCHEMA), follow(**options)
    start = stream.initialOffset()
    parts = stream.partitions(start, stream.latestOffset(start, ReadAllAvailable()))
    assert parts == batch.partitions()
    assert (len(parts), offsets(batch, parts)) == (tasks, list(range(10)))


def test_a_consumer_stays_at_the_start_of_a_batch_until_the_next_is_asked_for(events, follow):
    events.add([0])
    reader = follow(consumer="c", subscribe="e.quiet")
    start = reader.initialOffset()
    events.add([1, 2])
    end = reader.latestOffset(start, ReadAllAvailable())
    assert offsets(reader, reader.partitions(start, end)) == []
    assert events.places() == {"c": 1}

    replaying = follow(consumer="c")
    assert offsets(replaying, replaying.partitions(replaying.initialOffset(), end)) == [1, 2]
    assert events.places() == {"c": 1}
    assert replaying.latestOffset(end, ReadAllAvailable()) == end
    assert events.places() == {"c": 3}
    with pytest.raises(rbmq.LogError, match="another reader has taken over the consumer 'c'"):
        reader.latestOffset(end, ReadAllAvailable())


def test_a_new_checkpoint_moves_its_consumer_to_its_own_start(events, follow):
    events.add(range(5))
    for start, place in [("latest", 5), ("2", 2), ("earliest", 0)]:
        reader = follow(consumer="c", startingOffsets=start)
        end = reader.latestOffset(reader.initialOffset(), ReadAllAvailable())
        assert (end["began"], events.places()) == (place, {"c": place})


def test_a_consumer_goes_on_with_its_query_after_each_loss(events, follow):
    events.add([0, 1])
    reader = follow(consumer="c", failOnDataLoss="false")
    end = reader.latestOffset(reader.initialOffset(), ReadAllAvailable())
    events.make_again(max_size="1MiB")
    end = reader.latestOffset(end, ReadAllAvailable())
    assert events.places() == {"c": 0}
    events.outgrow(10)
    restarted = follow(consumer="c", failOnDataLoss="false")
    for _ in range(2):
        end = restarted.latestOffset(end, ReadAllAvailable())
    assert events.places() == {"c": events.state()["next_offset"]}


def test_a_consumer_follows_its_query_through_a_restart_of_the_broker(tmp_path, own):
    mq = Logged("127.0.0.1:0", rbmq.Config(broker={"data_dir": str(tmp_path)}), own, tmp_path)
    mq.admin().create_log("t", ["t"])
    reader = Format({"address": mq.address, "log": "t", "consumer": "c"}).streamReader(SCHEMA)
    start = reader.initialOffset()
    flush_each(mq.publisher(), [0, 1])
    end = reader.latestOffset(start, ReadAllAvailable())
    mq.restart()
    reader.latestOffset(end, ReadAllAvailable())
    reader.stop()
    assert mq.entry()["consumers"] == [{"name": "c", "next_offset": 2, "lag": 0}]


def test_the_initial_offset_stays_and_an_idle_log_makes_no_batch(events, follow):
    events.add([0])
    reader = follow()
    initial = reader.initialOffset()
    events.add([1])
    assert reader.initialOffset() == initial
    end = reader.latestOffset(initial, ReadAllAvailable())
    assert offsets(reader, reader.partitions(initial, end)) == [1]
    assert reader.latestOffset(end, ReadAllAvailable()) == end


def test_offsets_of_version_1_are_read_and_later_ones_refused(events, follow):
    events.add(range(5))
    saved = {"version": 1, "log_id": events.state()["id"], "offset": 2, "began": 0}
    reader = follow()
    end = reader.latestOffset(saved, ReadMaxRows(2))
    assert end == saved | {"offset": 4, "began": 2, "epoch": end["epoch"]}
    assert offsets(reader, reader.partitions(saved, end)) == [2, 3]
    with pytest.raises(rbmq.LogError, match="not of version 1 or 2"):
        reader.latestOffset(saved | {"version": 3}, ReadAllAvailable())


def test_a_log_that_has_become_shorter_is_data_loss(events, follow):
    events.add([0])
    saved = {"version": 1, "log_id": events.state()["id"], "offset": 9, "began": 0}
    with pytest.raises(rbmq.LogError, match="now ends at 1"):
        follow().latestOffset(saved, ReadAllAvailable())
    lenient = follow(failOnDataLoss="false")
    end = lenient.latestOffset(saved, ReadAllAvailable())
    assert offsets(lenient, lenient.partitions(saved, end)) == []
    assert end["offset"] == 1


@pytest.mark.parametrize("new", [1, 2])
def test_a_log_that_has_gone_back_is_data_loss_however_long_it_has_grown(tmp_path, own, new):
    data, backup = tmp_path / "data", tmp_path / "backup"
    mq = Logged("127.0.0.1:0", rbmq.Config(broker={"data_dir": str(data)}), own, data)
    mq.admin().create_log("t", ["t"])
    options, pub = {"address": mq.address, "log": "t"}, mq.publisher()
    strict = Format(options).streamReader(SCHEMA)
    lenient = Format(options | {"failOnDataLoss": "false"}).streamReader(SCHEMA)
    flush_each(pub, [0])
    early = strict.latestOffset(strict.initialOffset(), ReadAllAvailable())
    shutil.copytree(data / "logs", backup)
    flush_each(pub, [1])
    saved = strict.latestOffset(early, ReadAllAvailable())
    planned = strict.partitions(early, saved)
    mq.broker.close()
    shutil.rmtree(data / "logs")
    backup.rename(data / "logs")
    mq.restart()
    flush_each(pub, range(1, 1 + new))

    for call in [
        lambda: strict.latestOffset(saved, ReadAllAvailable()),
        lambda: strict.partitions(early, saved),
        lambda: offsets(strict, planned),
    ]:
        with pytest.raises(rbmq.LogError, match=r"has gone back, .* at offset 1.*failOnDataLoss"):
            call()
    for reader, start in [(strict, early), (lenient, saved)]:
        end = reader.latestOffset(start, ReadAllAvailable())
        assert offsets(reader, reader.partitions(start, end)) == list(range(1, 1 + new))
        reader.stop()


def test_what_retention_has_removed_fails_a_read_or_is_logged(events, follow, caplog):
    events.make_again(max_size="1MiB")
    strict, lenient = follow(), follow(failOnDataLoss="false")
    start = strict.initialOffset()
    events.add(range(10))
    planned = strict.partitions(start, strict.latestOffset(start, ReadAllAvailable()))
    events.outgrow(10)

    with pytest.raises(rbmq.LogError, match=r"removed offsets 0 to 9; .*failOnDataLoss"):
        offsets(strict, planned)
    assert offsets(lenient, planned) == []
    assert "retention has removed offsets 0 to 9" in caplog.text

    end = lenient.latestOffset(start, ReadMaxRows(1 << 30))
    with pytest.raises(rbmq.LogError, match="removed offsets 0 to"):
        strict.partitions(start, end)
    kept = offsets(lenient, lenient.partitions(start, end))
    assert kept == list(range(kept[0], events.state()["next_offset"]))
    assert f" to {kept[0] - 1}\n" in caplog.text

    with pytest.raises(rbmq.LogError, match=r"removed messages from 2013.*failOnDataLoss"):
        read(events, startingOffsets="2013-01-01T00:00Z")
    assert read(events, startingOffsets="2013-01-01T00:00Z", failOnDataLoss="false")[-1] == kept[-1]


def test_a_task_never_reads_a_log_that_was_made_again(events, caplog):
    events.add([0, 1])
    strict = Format(events.options).reader(SCHEMA)
    lenient = Format(events.options | {"failOnDataLoss": "false"}).reader(SCHEMA)
    planned = strict.partitions()
    events.make_again()
    events.add([0, 1])
    with pytest.raises(rbmq.LogError, match="made again"):
        offsets(strict, planned)
    assert offsets(lenient, planned) == []
    assert "made again, without offsets 0 to 1" in caplog.text


def test_damage_is_never_skipped(events, tmp_path):
    events.add(range(10), width=1000)
    (file,) = (tmp_path / "data/logs/events").glob("*.log")
    with file.open("r+b") as log:
        log.seek(5000)
        log.write(b"!")
    with pytest.raises(rbmq.LogError, match="damaged"):
        read(events, failOnDataLoss="false")
