"""A broker that starts on files which a crash has torn, or which something else has damaged."""

import contextlib
import json
import random
import shutil
import sqlite3

import pytest

import rbmq
from tests.support.brokers import expect_numbered, numbered
from tests.support.log_files import (
    BATCH_END,
    BATCH_HEADER,
    FILE_HEADER,
    INDEX_ENTRY,
    SECTOR,
    files_of,
    parse,
    parse_index,
)
from tests.support.logs import contents, flush_each
from tests.support.waiting import WAIT

pytestmark = pytest.mark.tcp_only

COUNT = 27


@pytest.fixture
def folder(data_dir):
    return data_dir / "logs" / "t"


@pytest.fixture
def stopped(make_logged, folder):
    """A broker that has stopped. It left `COUNT` messages in four files, with three in the last."""
    mq = make_logged({"t": {"max_size": "64KiB"}})
    with mq.publisher() as pub, mq.reader(consumer="billing") as reader:
        flush_each(pub, range(COUNT))
        reader.commit(0)
    mq.broker.close()
    assert [len(parse(path).batches) for path in files_of(folder)] == [8, 8, 8, 3]
    return mq


def write_and_stop(mq, payloads):
    with mq.publisher() as pub:
        for payload in payloads:
            pub.publish("t", payload)
            pub.flush(WAIT)
    mq.broker.close()
    return files_of(mq.data_dir / "logs" / "t")[-1]


@contextlib.contextmanager
def flipped(path, position):
    whole = path.read_bytes()
    overwrite(path, position, bytes([whole[position] ^ 1 << position % 8]))
    yield
    overwrite(path, 0, whole)


def overwrite(path, position, data):
    with path.open("r+b") as file:
        file.seek(position)
        file.write(data)


def refusal(mq):
    """Why the broker does not start. It must leave every file as it is."""
    before = contents(mq.data_dir)
    with pytest.raises(rbmq.LogError) as error:
        mq.restart()
    assert contents(mq.data_dir) == before
    return str(error.value)


def fault_after(mq, good):
    """What a reader is told once it has had that many messages."""
    with mq.reader() as reader:
        expect_numbered(reader, range(good))
        with pytest.raises(rbmq.LogError) as error:
            reader.receive(timeout=WAIT)
    return str(error.value)


@pytest.mark.parametrize("zeros", [0, 5, 5000])
def test_a_file_cut_at_any_byte_of_its_last_batches_recovers_and_grows(logged, folder, zeros):
    payloads = [b"the 1st.", b"the 2nd.", b"the 3rd."]
    path = write_and_stop(logged, payloads)
    whole, batches = path.read_bytes(), parse(path).batches
    # One broker recovers them all, each as a log of its own.
    cuts = range(batches[1].start, len(whole) + 1)
    for cut in cuts:
        copy = folder.with_name(str(cut))
        copy.mkdir()
        (copy / "log.json").write_text(json.dumps({"version": 1, "topics": [str(cut)]}))
        (copy / path.name).write_bytes(whole[:cut] + bytes(zeros))
    logged.restart()
    with logged.publisher() as pub:
        for cut in cuts:
            pub.publish(str(cut), b"new")
    logged.restart()
    ends = {entry["name"]: entry["next_offset"] for entry in logged.admin().logs()}
    for cut in cuts:
        # Zeros in the place of a batch's end take nothing from it.
        kept = sum(batch.end - min(zeros, len(BATCH_END)) <= cut for batch in batches)
        expected = [*payloads[:kept], b"new"]
        assert ends[str(cut)] == len(expected), f"cut at {cut}"
        with logged.reader(log=str(cut)) as reader:
            assert [reader.receive(timeout=WAIT).data for _ in expected] == expected


def test_a_file_cut_back_to_its_header_goes_on_from_the_file_before(stopped, folder, caplog):
    path = files_of(folder)[-1]
    start = parse(path).batches[0].start
    path.write_bytes(path.read_bytes()[: start + 100])
    stopped.restart()
    assert "cut 100 bytes of an unfinished write off the log 't'" in caplog.text
    assert path.stat().st_size == start
    flush_each(stopped.publisher(), [24])
    assert stopped.payloads() == [numbered(n) for n in range(25)]


@pytest.mark.parametrize("part", ["records", "header", "mark"])
def test_a_sector_that_was_never_written_takes_the_last_group_with_it(logged, part):
    flush_each(logged.publisher(), [0])
    # A commit is one group of several batches, so there are whole ones after the hole.
    logged.commit(0, *(logged.stage([b"x" * 2000]) for _ in range(3)))
    path = write_and_stop(logged, [])
    _, _, second, _, mark = parse(path).batches
    start = {"records": second.end // SECTOR * SECTOR - SECTOR, "header": second.start}
    position = start.get(part, mark.start)
    overwrite(path, position, bytes(SECTOR - position % SECTOR))
    logged.restart()
    assert logged.payloads() == [numbered(0)]
    assert logged.commit(0, logged.stage([b"again"]), run="second run")


def test_a_blank_sector_in_what_was_synced_is_damage(logged):
    path = write_and_stop(logged, [b"x" * 2000, b"later"])
    overwrite(path, SECTOR, bytes(SECTOR))
    assert f"{path} is damaged at byte {FILE_HEADER.size}" in refusal(logged)


def test_a_flipped_bit_in_a_last_batch_of_zeros_is_no_torn_tail(logged):
    path = write_and_stop(logged, [b"first", bytes(4 * SECTOR)])
    last = parse(path).batches[-1]
    for position in (last.start + 8, last.start + BATCH_HEADER.size + 8, 2 * SECTOR, last.end - 9):
        with flipped(path, position):
            assert f"{path} is damaged at byte {last.start}" in refusal(logged)


def test_a_flipped_bit_anywhere_in_the_newest_file_stops_the_broker(make_logged, folder):
    mq = make_logged({"t": {"max_size": "4KiB"}})
    path = write_and_stop(mq, [bytes(600), b"early", b"last"])
    file = parse(path)
    assert (len(file.marks), len(file.batches)) == (1, 2)
    for position in range(file.batches[0].start):
        with flipped(path, position):
            assert str(path) in refusal(mq), f"byte {position}"
    for batch in file.batches:
        for position in range(batch.start, batch.end - len(BATCH_END)):
            with flipped(path, position):
                assert f"{path} is damaged at byte {batch.start}" in refusal(mq), f"byte {position}"
    mq.restart()
    assert mq.payloads() == [bytes(600), b"early", b"last"]


def test_cutting_a_damaged_file_where_the_error_says_gives_up_just_the_rest(stopped, folder):
    path = files_of(folder)[-1]
    start = parse(path).batches[1].start
    overwrite(path, start + 500, b"damage")
    assert f"cut it to {start} bytes to give up the offsets from 25 on" in refusal(stopped)
    path.write_bytes(path.read_bytes()[:start])
    stopped.restart()
    assert stopped.payloads() == [numbered(n) for n in range(25)]


def test_damage_inside_a_commit_is_said_to_cost_all_of_that_commit(logged):
    flush_each(logged.publisher(), [0])
    logged.commit(0, logged.stage([b"first"]), logged.stage([b"second" * 20]))
    flush_each(logged.publisher(), [3])
    logged.broker.close()
    (path,) = files_of(logged.data_dir / "logs" / "t")
    overwrite(path, path.read_bytes().index(b"second"), b"damage")
    assert "give up the offsets from 1 on" in refusal(logged)


def test_a_flipped_bit_in_the_header_of_an_older_file_stops_the_broker(stopped, folder):
    path = files_of(folder)[1]
    for position in range(FILE_HEADER.size):
        with flipped(path, position):
            assert str(path) in refusal(stopped), f"byte {position}"


def test_a_flipped_bit_in_an_older_batch_stops_a_reader_just_there(stopped, folder):
    path = files_of(folder)[1]
    batch = parse(path).batches[3]
    # Each field of the header, the record's prefix and topic, and both ends of the payload.
    places = [*range(0, BATCH_HEADER.size + 20, 4), batch.end - batch.start - len(BATCH_END) - 1]
    for place in places:
        with flipped(path, batch.start + place):
            before = contents(folder)
            stopped.restart()
            assert f"{path} is damaged at byte {batch.start}" in fault_after(stopped, batch.offset)
            expect_numbered(stopped.reader(start=16), range(16, COUNT))
            stopped.broker.close()
            assert contents(folder) == before


@pytest.mark.parametrize("lost", [1, 1104])
def test_an_older_file_that_is_cut_short_is_never_skipped(stopped, folder, lost):
    path = files_of(folder)[1]
    path.write_bytes(path.read_bytes()[:-lost])
    stopped.restart()
    assert f"{path} is damaged" in fault_after(stopped, 15)


def test_removing_a_damaged_older_file_and_those_before_it_leaves_the_rest(stopped, folder):
    for path in files_of(folder)[:2]:
        path.unlink()
        path.with_suffix(".index").unlink()
    stopped.restart()
    assert stopped.payloads() == [numbered(n) for n in range(16, COUNT)]


def test_removing_the_newest_file_and_its_index_gives_up_just_its_messages(stopped, folder):
    for path in folder.glob("*24.*"):
        path.unlink()
    stopped.restart()
    flush_each(stopped.publisher(), [24])
    assert stopped.payloads() == [numbered(n) for n in range(25)]


def test_removing_damaged_consumers_loses_only_their_commits(stopped, folder):
    (folder / "consumers.db").unlink()
    stopped.restart()
    assert stopped.entry()["consumers"] == []
    expect_numbered(stopped.reader(consumer="billing"), range(COUNT))


def test_a_missing_file_in_the_middle_is_never_skipped(stopped, folder):
    files_of(folder)[1].unlink()
    stopped.restart()
    assert "the file after it is missing" in fault_after(stopped, 8)
    with pytest.raises(rbmq.LogError, match="missing"):
        stopped.reader(start=10).receive(timeout=WAIT)


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("*24.log", "24.log is missing"),
        ("0*", "has lost all its .log files"),
        ("log.json", "log.json"),
    ],
)
def test_a_missing_file_that_the_log_cannot_do_without_stops_the_broker(
    stopped, folder, pattern, words
):
    for path in folder.glob(pattern):
        path.unlink()
    assert words in refusal(stopped)


def test_a_file_under_another_name_stops_the_broker(stopped, folder):
    shutil.copy(files_of(folder)[0], folder / f"{COUNT:020}.log")
    assert "it has been renamed" in refusal(stopped)


def test_a_file_of_another_log_stops_the_broker(stopped, folder):
    stopped.restart()
    stopped.admin().create_log("other", ["other"])
    stopped.broker.close()
    shutil.copy(files_of(folder.with_name("other"))[0], folder)
    assert "it belongs to another log" in refusal(stopped)


@pytest.mark.parametrize("name", ["log.json", "consumers.db"])
def test_damaged_settings_or_consumers_stop_the_broker(stopped, folder, name):
    overwrite(folder / name, 0, b"damage")
    assert str(folder / name) in refusal(stopped)


@pytest.mark.parametrize("name", [f"{0:020}.log", f"{24:020}.log", "log.json", "consumers.db"])
def test_a_newer_format_asks_for_an_upgrade(stopped, folder, name):
    path, known = folder / name, {"log.json": 3, "consumers.db": 2}.get(name, 1)
    if path.suffix == ".log":
        overwrite(path, 8, (2).to_bytes(4, "little"))
    elif path.suffix == ".json":
        path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 4, "new": True}))
    else:
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA user_version = 3")
    reason = refusal(stopped)
    assert str(path) in reason
    assert f"version {known + 1}, and this broker reads up to version {known}; upgrade" in reason


INDEX_FAULTS = {
    "missing": None,
    "empty": lambda entries: b"",
    "cut short": lambda entries: pack(entries)[:-5],
    "zeros": lambda entries: bytes(len(pack(entries))),
    "noise": lambda entries: random.Random(0).randbytes(1000),
    "reversed": lambda entries: pack(reversed(entries)),
    "wrong offsets": lambda entries: pack((o - 1, t, p) for o, t, p in entries),
    "wrong times": lambda entries: pack((o, 1, p) for o, t, p in entries),
    "wrong positions": lambda entries: pack((o, t, p + 8) for o, t, p in entries),
}


def pack(entries):
    return b"".join(INDEX_ENTRY.pack(*entry) for entry in entries)


@pytest.mark.parametrize("fault", INDEX_FAULTS)
def test_a_bad_index_changes_nothing_that_a_reader_gets(make_logged, folder, fault):
    mq, size = make_logged({"t": {"max_size": "2MiB"}}), 40_000
    flush_each(mq.publisher(), range(12), size=size)
    messages = mq.messages()
    mq.broker.close()
    for path in files_of(folder):
        entries = parse_index(path)
        assert len(entries) > 1
        path.with_suffix(".index").unlink()
        if spoil := INDEX_FAULTS[fault]:
            path.with_suffix(".index").write_bytes(spoil(entries))
    mq.restart()
    for message in messages:
        for start in (message.offset, message.timestamp):
            with mq.reader(start=start) as reader:
                expect_numbered(reader, [message.offset], size)
