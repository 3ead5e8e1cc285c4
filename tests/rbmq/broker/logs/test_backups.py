"""A backup of a running broker: what it has, and what becomes of one that breaks off."""

import collections
import contextlib
import errno
import os
import random
import resource
import signal
import sqlite3
import threading
import time

import pytest

import rbmq
from rbmq._client import backup
from rbmq._wire.pieces import Heading
from rbmq.broker._logs.backups import Snapshot
from tests.support.children import pause, say
from tests.support.jobs import finish, number_of, queue_jobs
from tests.support.logs import Logged, config_with_logs, contents, flush_each
from tests.support.waiting import BRIEF, WAIT, background, until

tcp_only = pytest.mark.tcp_only
# More than the stream of a backup holds.
MESSAGES, SIZE = 100, 50_000


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "backups" / "monday"


@pytest.fixture
def restore(listen, make_config, own):
    """Starts a broker on a folder, with no log in its config."""
    return lambda folder: Logged(listen, config_with_logs(make_config, folder, {}), own, folder)


@pytest.fixture
def mq(make_logged):
    mq = make_logged({}, buffer_size="1MiB")
    mq.admin().create_log("t", ["t", "t.>"], max_size="8MiB")
    queue_jobs(mq, range(MESSAGES), size=SIZE)
    return mq


@pytest.fixture
def held(monkeypatch):
    """`held(admin, folder)` starts a backup that stands still until `held.go_on` is set."""
    begun, go_on = threading.Semaphore(0), threading.Event()

    def receive_later(*arguments):
        begun.release()
        assert go_on.wait(WAIT)
        backup.receive_files(*arguments)

    def start(admin, folder):
        future = background(admin.backup, folder)
        assert begun.acquire(timeout=WAIT)
        return future

    monkeypatch.setattr("rbmq._client.admin.receive_files", receive_later)
    start.go_on = go_on
    yield start
    go_on.set()


def await_no_snapshot(data_dir):
    until(lambda: not list(data_dir.glob("logs/.*")))


def expect_all(copy):
    assert list(map(number_of, copy.messages())) == list(range(MESSAGES))


def test_a_broker_starts_on_a_backup_with_all_that_the_first_one_had(mq, folder, restore, data_dir):
    admin = mq.admin()
    admin.create_log("empty", ["e"], max_age="1d", until_done=True)
    mq.reader(consumer="c").commit(41)
    with mq.worker() as worker:
        worker.receive(WAIT).reject("bad")
        finish(worker, 9)
    stage = mq.stage([b"%d" % MESSAGES], topic="t.x")
    admin.update_log("t", topics=["t.>"])
    admin.backup(folder)
    await_no_snapshot(data_dir)
    copy = restore(folder)
    for before, after in zip(admin.logs(), copy.admin().logs(), strict=True):
        assert before | {"groups": []} == after | {"groups": []}
    expect_all(copy)
    assert copy.reader("t", consumer="c").receive(WAIT).offset == 42
    assert [(number_of(job), job.reason) for job in copy.dead_jobs()] == [(0, "bad")]
    assert copy.commit(0, stage)
    assert finish(copy.worker(), MESSAGES - 9) == list(range(10, MESSAGES + 1))


@tcp_only
def test_a_backup_that_is_slow_holds_nothing_up_and_loses_nothing_to_what_is_removed(
    mq, folder, restore, held, data_dir
):
    admin = mq.admin()
    mq.reader(consumer="c").close()
    backing_up = held(admin, folder)
    queue_jobs(mq, range(2 * MESSAGES), size=SIZE)
    until(lambda: mq.entry()["first_offset"] > MESSAGES)
    admin.delete_log("t")
    held.go_on.set()
    backing_up.result(WAIT)
    await_no_snapshot(data_dir)
    expect_all(copy := restore(folder))
    assert copy.reader(consumer="c").receive(WAIT).offset == 0


@tcp_only
def test_no_file_goes_between_the_copy_of_the_places_and_that_of_the_messages(
    mq, folder, restore, monkeypatch
):
    reader, add_stages = mq.reader(consumer="c"), Snapshot.add_stages

    def move_on_first(*arguments):
        reader.commit(MESSAGES - 1)
        time.sleep(3 * BRIEF)
        add_stages(*arguments)

    mq.admin().update_log("t", until_done=True)
    monkeypatch.setattr(Snapshot, "add_stages", move_on_first)
    mq.admin().backup(folder)
    until(lambda: mq.entry()["first_offset"] > 0)
    assert restore(folder).reader(consumer="c").receive(WAIT).offset == 0


@tcp_only
def test_a_disk_without_hard_links_can_be_backed_up(mq, folder, restore, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "link", refuse)
    mq.admin().backup(folder)
    expect_all(restore(folder))


class Load:
    """Two publishers, a consumer, and workers that publish a result for each job or reject it."""

    def __init__(self, mq, seed):
        self.flushed, self.committed, self.answered = {}, -1, set()
        self._mq, self._seed, self._stop = mq, seed, threading.Event()
        reader, workers = mq.reader(consumer="c"), [mq.worker() for _ in range(2)]
        self._running = [
            background(self._publish, "t.a"),
            background(self._publish, "t.b"),
            background(self._consume, reader),
            *(background(self._work, worker) for worker in workers),
        ]

    def stop(self):
        self._stop.set()
        for each in self._running:
            each.result(WAIT)

    def _publish(self, topic):
        draw, pub, number = random.Random(f"{self._seed}{topic}"), self._mq.publisher(), 0
        while not self._stop.wait(0.005):
            for _ in range(draw.randint(1, 12)):
                pub.publish(topic, b"%*d" % (draw.randint(1, 20_000), number), timeout=WAIT)
                pub.publish(f"brief.{topic}", bytes(draw.randint(1, 5000)), timeout=WAIT)
                number += 1
            pub.flush(WAIT)
            self.flushed[topic] = number

    def _batches(self, receiver):
        while not self._stop.is_set():
            with contextlib.suppress(TimeoutError):
                yield receiver.receive_many(timeout=BRIEF)

    def _consume(self, reader):
        for messages in self._batches(reader):
            reader.commit(messages[-1])
            self.committed = messages[-1].offset

    def _work(self, worker):
        pub = self._mq.publisher()
        for jobs in self._batches(worker):
            good = [job for job in jobs if job.offset % 50]
            pub.publish_many("results", [key_of(job) for job in good], timeout=WAIT)
            pub.flush(WAIT)
            for job in jobs:
                job.ack() if job.offset % 50 else job.reject()
            worker.flush(WAIT)
            self.answered |= {job.offset for job in jobs}


def key_of(job):
    return b"%s %d %d" % (job.topic.encode(), number_of(job), job.offset)


def check_copy(copy, flushed, committed, answered):
    entry, brief = copy.entry(), copy.entry("brief")
    (consumer,), (group,) = entry["consumers"], entry["groups"]
    assert (entry["error"], group["lost"]) == (None, 0)
    assert max(committed + 1, entry["first_offset"]) <= consumer["next_offset"]
    assert brief["next_offset"] >= sum(flushed.values())
    rest = [each.offset for each in copy.reader(consumer="c", end="latest")]
    assert rest == list(range(consumer["next_offset"], entry["next_offset"]))
    with copy.worker() as worker:
        waiting = {}
        while len(waiting) < group["waiting"] + group["in_hand"] or copy.group()["waiting"]:
            waiting |= {job.offset: key_of(job) for job in worker.receive_many(timeout=WAIT)}
    assert not waiting.keys() & answered
    # Each job has its result, is dead, or is given out again.
    keys = {*copy.payloads("results"), *map(key_of, copy.dead_jobs(limit=10**6)), *waiting.values()}
    parts = [key.decode().split() for key in keys]
    assert sorted(int(offset) for *_, offset in parts) == list(range(entry["next_offset"]))
    numbers = collections.defaultdict(list)
    for topic, number, _ in parts:
        numbers[topic].append(int(number))
    for topic, count in flushed.items():
        assert sorted(numbers[topic])[:count] == list(range(count))


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n > 0)) for n in range(5)]
)
@tcp_only
def test_a_backup_under_load_has_all_that_was_flushed_before_it_began(
    make_killable, listen, make_config, own, tmp_path, seed
):
    logs = {"t": {"until_done": True, "max_age": "1d"}, "brief": {"max_size": "64KiB"}}
    mq, draw = make_killable(logs | {"results": {}}, buffer_size="256KiB"), random.Random(seed)
    admin, load, promises = mq.admin(), Load(mq, seed), {}
    for number in range(3):
        time.sleep(draw.uniform(0, 0.3))
        promises[tmp_path / f"{number}"] = dict(load.flushed), load.committed, set(load.answered)
        admin.backup(tmp_path / f"{number}")
    load.stop()
    for folder, promised in promises.items():
        config = config_with_logs(make_config, folder, {}, resume_within="10ms")
        check_copy(Logged(listen, config, own, folder), *promised)


@tcp_only
def test_a_folder_that_is_in_use_is_refused_and_left_as_it_is(mq, folder, tmp_path):
    admin = mq.admin()
    (folder / "lost+found").mkdir(parents=True)
    admin.backup(str(folder))
    before = contents(folder)
    (tmp_path / "file").write_text("mine")
    for target, words in [
        (folder, "it is not empty"),
        (tmp_path / "file", "Not a directory"),
        (tmp_path / "file" / "below", "File exists"),
    ]:
        with pytest.raises(rbmq.LogError, match=f"cannot write a backup to {target}: {words}"):
            admin.backup(target)
    with pytest.raises(ValueError, match="needs the name of a folder"):
        admin.backup("")
    assert (contents(folder), (tmp_path / "file").read_text()) == (before, "mine")


@tcp_only
def test_a_broker_without_logs_gives_an_empty_backup_and_one_without_a_disk_none(
    make_logged, listen, config, own, folder, restore
):
    broker = own(rbmq.Broker(listen, config=config))
    with pytest.raises(rbmq.LogError, match="nothing to back up: the broker has no data directory"):
        own(rbmq.Admin(broker.address, config=config)).backup(folder)
    assert not folder.exists()
    make_logged({}).admin().backup(folder)
    assert restore(folder).admin().logs() == []


def test_a_backup_that_the_brokers_end_cuts_off_leaves_nothing(mq, folder, held, data_dir, restore):
    admin = mq.admin()
    backing_up = held(admin, folder)
    mq.restart()
    held.go_on.set()
    with pytest.raises(rbmq.ConnectionLost, match="the backup has broken off"):
        backing_up.result(WAIT)
    assert not folder.exists()
    await_no_snapshot(data_dir)
    admin.backup(folder)
    expect_all(restore(folder))


@tcp_only
def test_closing_the_admin_ends_its_backups_of_which_there_can_be_eight(
    mq, tmp_path, held, data_dir
):
    admin = mq.admin()
    running = [held(admin, tmp_path / "backups" / f"{number}") for number in range(8)]
    with pytest.raises(rbmq.LogError, match="8 backups already"):
        admin.backup(tmp_path / "backups" / "more")
    admin.close()
    held.go_on.set()
    for each in running:
        with pytest.raises(rbmq.Closed):
            each.result(WAIT)
    assert list((tmp_path / "backups").iterdir()) == []
    await_no_snapshot(data_dir)


def back_up_in_part(address, folder):
    def receive_one_piece(read, draft):
        (draft / "logs" / "piece").write_bytes(read(Heading.read(read).size))
        say("begun")
        pause()

    rbmq._client.admin.receive_files = receive_one_piece
    rbmq.Admin(address).backup(folder)


@tcp_only
@pytest.mark.slow
def test_no_broker_starts_on_a_backup_whose_process_was_killed(
    mq, folder, spawn, restore, data_dir
):
    child = spawn(back_up_in_part, mq.address, str(folder), config=mq.config)
    assert child.hear() == "begun"
    child.kill()
    await_no_snapshot(data_dir)
    with pytest.raises(rbmq.LogError, match="a backup that has not been finished"):
        restore(folder)


@contextlib.contextmanager
def no_room_beyond(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_backup_without_room_says_so_and_the_next_one_works(
    mq, folder, restore, data_dir, monkeypatch
):
    def receive_on_a_small_disk(*arguments):
        with no_room_beyond(500_000):
            backup.receive_files(*arguments)

    admin = mq.admin()
    with monkeypatch.context() as patch:
        patch.setattr("rbmq._client.admin.receive_files", receive_on_a_small_disk)
        with pytest.raises(rbmq.LogError, match=f"cannot write a backup to {folder}: File too"):
            admin.backup(folder)
    assert not folder.exists()
    await_no_snapshot(data_dir)
    admin.backup(folder)
    assert admin.reconnects == 0
    expect_all(restore(folder))


@tcp_only
@pytest.mark.slow
def test_a_broker_without_room_for_its_snapshot_says_so_and_works_on(
    disk, make_killable, folder, data_dir
):
    mq = make_killable({"t": {"max_size": "16KiB"}})
    admin, worker = mq.admin(), mq.worker()
    words = "snapshot on the broker's disk: .* disk is full"
    with disk.suffering("no room for groups"), pytest.raises(rbmq.LogError, match=words):
        admin.backup(folder)
    await_no_snapshot(data_dir)
    queue_jobs(mq, [0])
    assert finish(worker, 1) == [0]
    flush_each(mq.publisher(), range(30))
    until(lambda: mq.entry()["first_offset"])
    admin.backup(folder)
    with contextlib.closing(sqlite3.connect(folder / "logs" / "t" / "groups.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@tcp_only
def test_a_file_that_the_broker_cannot_read_whole_fails_the_backup(mq, folder, data_dir):
    os.truncate(data_dir / "logs" / "t" / f"{0:020}.log", 1000)
    with pytest.raises(rbmq.LogError, match=r"broken off: .*/t/0+\.log has been cut short"):
        mq.admin().backup(folder)
    assert not folder.exists()


@tcp_only
@pytest.mark.parametrize(
    "name", ["../out", "logs/../../../out", "{}/out", "logs//out", "logs/t/\0", "logs", ""]
)
def test_a_name_that_could_leave_the_folder_is_refused(make_logged, folder, monkeypatch, name):
    def send(_, writer):
        writer.write(Heading(name.format(folder.parent), 1).encode() + b"x")

    monkeypatch.setattr(Snapshot, "send", send)
    with pytest.raises(rbmq.LogError, match="which no data directory can have"):
        make_logged().admin().backup(folder)
    assert list(folder.parent.iterdir()) == []


@tcp_only
@pytest.mark.parametrize("heading", [b"", b"[]", b'{"size":-1}', b'{"path":"\xff"}'])
def test_a_malformed_stream_is_refused(make_logged, folder, monkeypatch, heading):
    data = len(heading).to_bytes(2, "little") + heading
    monkeypatch.setattr(Snapshot, "send", lambda _, writer: writer.write(data))
    with pytest.raises(rbmq.LogError, match="malformed backup"):
        make_logged().admin().backup(folder)


@tcp_only
def test_a_backup_times_out_when_the_broker_stands_still(mq, folder, monkeypatch, data_dir):
    go_on, send = threading.Event(), Snapshot.send
    monkeypatch.setattr(Snapshot, "send", lambda *both: go_on.wait(WAIT) and send(*both))
    admin = mq.admin()
    admin._timeout = BRIEF
    with pytest.raises(TimeoutError):
        admin.backup(folder)
    go_on.set()
    assert not folder.exists()
    await_no_snapshot(data_dir)
