"""A disk that is slow, failing, full or out of bounds, and a directory that is taken."""

import contextlib
import subprocess
import sys

import pytest

import rbmq
from tests.support.brokers import FLOOD, numbered, publish_numbered
from tests.support.log_files import files_of, parse
from tests.support.logs import contents, flush_each
from tests.support.outages import Remote, await_reconnect
from tests.support.waiting import BRIEF, WAIT, background, blocked, still_waits, until

pytestmark = pytest.mark.tcp_only

FAULTS = {
    "failed sync": r"cannot (sync|write) .*0\.log: Input/output error",
    "full disk": r"cannot write .*0\.log: No space left on device; free some space",
}


@pytest.fixture
def mq(disk, make_killable):
    return make_killable()


def flush_once_mended(pub):
    def flushes():
        with contextlib.suppress(rbmq.LogError):
            pub.flush(WAIT)
            return True

    until(flushes)


@contextlib.contextmanager
def read_only(path):
    mode = path.stat().st_mode
    path.chmod(mode & ~0o222)
    try:
        yield
    finally:
        path.chmod(mode)


@pytest.mark.parametrize("call", ["flush", "close"])
def test_neither_a_publisher_nor_a_reader_is_told_of_a_message_before_its_sync(mq, disk, call):
    pub, reader = mq.publisher(), mq.reader()
    with disk.suffering("held sync") as struck:
        pub.publish("t", b"kept")
        waiting = background(getattr(pub, call))
        struck()
        assert still_waits(waiting)
        with pytest.raises(TimeoutError):
            reader.receive(timeout=BRIEF)
        assert mq.entry()["next_offset"] == 0
    waiting.result(WAIT)
    assert reader.receive(timeout=WAIT).data == b"kept"


def test_a_sync_that_hangs_holds_up_nobody_else(mq, disk):
    with disk.suffering("held sync") as struck:
        mq.publisher().publish("t", b"kept")
        struck()
        assert mq.still_serves()


def test_a_flush_waits_for_the_sync_across_a_cut_connection(mq, disk, own):
    remote = Remote(mq, own)
    pub = remote.publisher()
    with disk.suffering("held sync") as struck:
        pub.publish("t", b"once")
        flushing = background(pub.flush)
        struck()
        remote.gateway.cut()
        await_reconnect(pub)
        assert still_waits(flushing)
    flushing.result(WAIT)
    assert mq.payloads() == [b"once"]


def test_a_message_that_was_written_and_never_synced_is_kept_once_after_a_kill(mq, disk):
    pub = mq.publisher()
    with disk.suffering("held sync") as struck:
        pub.publish("t", b"once")
        struck()
        mq.kill()
    with disk.suffering("held sync") as struck:
        # The new broker finds it in the page cache, and may vouch for it only after a sync.
        starting = background(mq.start)
        struck()
        flushing = blocked(pub.flush)
    starting.result(WAIT)
    flushing.result(WAIT)
    assert mq.payloads() == [b"once"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_of_the_disk_is_an_error_that_loses_nothing(mq, disk, data_dir, fault):
    pub = mq.publisher()
    flush_each(pub, range(3))
    (path,) = files_of(data_dir / "logs" / "t")
    before = path.read_bytes()
    with disk.suffering(fault):
        publish_numbered(pub, range(3, 6))
        with pytest.raises(rbmq.LogError, match=FAULTS[fault]):
            pub.flush(WAIT)
        assert str(path) in mq.entry()["error"]
        until(lambda: "the log 't' is in trouble" in mq.process.stderr)
        assert path.read_bytes().startswith(before)
        assert mq.payloads() == [numbered(n) for n in range(3)]
        assert mq.still_serves()
    flush_once_mended(pub)
    assert mq.entry()["error"] is None
    assert sum(len(batch.records) for batch in parse(path).batches) == 6
    mq.crash()
    assert mq.payloads() == [numbered(n) for n in range(6)]


@pytest.mark.parametrize("fault", FAULTS)
def test_what_a_faulty_disk_refused_reaches_the_next_broker(mq, disk, fault):
    pub = mq.publisher()
    with disk.suffering(fault):
        publish_numbered(pub, range(3))
        with pytest.raises(rbmq.LogError):
            pub.flush(WAIT)
        mq.kill()
    mq.start()
    flush_once_mended(pub)
    assert mq.payloads() == [numbered(n) for n in range(3)]


def test_on_a_full_disk_a_publish_that_must_wait_raises_and_sends_nothing(mq, disk):
    pub, numbers = mq.publisher(), iter(range(FLOOD))
    with disk.suffering("full disk"), pytest.raises(rbmq.LogError, match="No space left"):
        publish_numbered(pub, numbers)
    flush_once_mended(pub)
    refused = next(numbers) - 1
    assert mq.payloads() == [numbered(n) for n in range(refused)]


def test_on_a_full_disk_close_raises(mq, disk):
    pub = mq.publisher()
    with disk.suffering("full disk"):
        pub.publish("t", numbered(0))
        with pytest.raises(rbmq.LogError, match="No space left"):
            pub.close()


def test_a_commit_on_a_full_disk_adds_nothing_and_can_be_run_again(mq, disk):
    staged = mq.stage([b"row"])
    with disk.suffering("full disk"), pytest.raises(rbmq.LogError, match="No space left"):
        mq.commit(0, staged)
    mq.crash()
    assert mq.payloads() == []
    assert mq.commit(0, mq.stage([b"row"]), run="second run")
    assert mq.payloads() == [b"row"]


def test_a_flush_returns_when_the_log_that_cannot_write_is_deleted(mq, disk):
    pub = mq.publisher()
    with disk.suffering("full disk"):
        pub.publish("t", numbered(0))
        with pytest.raises(rbmq.LogError):
            pub.flush(WAIT)
        mq.admin().delete_log("t")
        flush_once_mended(pub)
        stats = mq.admin().stats()
    assert (stats["logs"], stats["messages_in"], pub.reconnects) == ([], 1, 0)


def test_a_flush_that_waits_returns_when_its_log_is_deleted(mq, disk):
    pub, admin = mq.publisher(), mq.admin()
    with disk.suffering("held sync") as struck:
        pub.publish("t", b"doomed")
        struck()
        flushing, deleting = blocked(pub.flush), blocked(admin.delete_log, "t")
    deleting.result(WAIT)
    flushing.result(WAIT)
    assert admin.logs() == []


@pytest.mark.parametrize("name", ["lock", "logs/t", f"logs/t/{0:020}.log"])
def test_a_broker_that_may_not_write_says_where_and_changes_nothing(mq, data_dir, name):
    flush_each(mq.publisher(), range(3))
    mq.kill()
    before = contents(data_dir)
    with read_only(data_dir / name), pytest.raises(rbmq.LogError, match="Permission den") as error:
        mq.start()
    assert str(data_dir / name) in str(error.value)
    assert contents(data_dir) == before
    mq.start()
    assert mq.payloads() == [numbered(n) for n in range(3)]


def test_a_new_data_directory_that_may_not_be_written_is_named(make_killable, data_dir):
    data_dir.mkdir()
    with read_only(data_dir), pytest.raises(rbmq.LogError, match="Permission denied") as error:
        make_killable()
    assert f"data directory {data_dir}" in str(error.value)


def test_a_folder_that_takes_no_new_file_is_an_error_that_loses_nothing(make_killable, data_dir):
    mq = make_killable({"t": {"max_size": "64KiB"}})
    pub = mq.publisher()
    folder, advice = data_dir / "logs" / "t", "let the broker's user write"
    with read_only(folder), pytest.raises(rbmq.LogError, match=f"cannot write to .*{advice}"):
        flush_each(pub, [0])  # The first write needs the file of its epoch.
    flush_once_mended(pub)
    with read_only(folder):
        flush_each(pub, [1], size=10_000)
        with pytest.raises(rbmq.LogError, match=f"cannot create .*{advice}"):
            flush_each(pub, [2], size=10_000)
    flush_once_mended(pub)
    assert mq.payloads() == [numbered(0), numbered(1, 10_000), numbered(2, 10_000)]


def test_a_second_broker_on_a_data_directory_exits_with_1_and_names_it(logged, listen, data_dir):
    flush_each(logged.publisher(), [0])
    # Were this to open and close the lock file, it would release the lock for the whole process.
    with pytest.raises(rbmq.LogError, match="another broker"):
        rbmq.Broker(listen, config=logged.config)
    before = contents(data_dir / "logs")
    command = [sys.executable, "-m", "rbmq", "broker", "--listen", listen, "--data-dir"]
    second = subprocess.run(
        [*command, data_dir], capture_output=True, text=True, timeout=WAIT, check=False
    )
    assert (second.returncode, second.stdout) == (1, "")
    assert f"another broker is using the data directory {data_dir}" in second.stderr
    assert "Traceback" not in second.stderr
    assert contents(data_dir / "logs") == before
    assert logged.payloads() == [numbered(0)]
