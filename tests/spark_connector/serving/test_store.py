"""The files that the service adds to a checkpoint."""

import json
import zlib
from pathlib import Path

import msgspec
import pytest

from rbmq import LogError
from spark_connector._serving import store
from spark_connector._serving.changes import Change
from spark_connector._serving.cuts import Cut, ranges_of
from spark_connector._serving.store import Store
from tests.spark_connector.serving.stand_ins import Folder

# Written by the first release that has this format. Never change these files.
FIXTURE = Path(__file__).with_name("fixtures") / "v1"


@pytest.fixture
def folder():
    return Folder({path.name: path.read_bytes() for path in (FIXTURE / "matching").iterdir()})


def test_the_first_format_opens(folder):
    cut = Cut.read(json.loads((FIXTURE / "offset.json").read_text()))
    ((changes,), (events,)) = ranges_of(cut.subscriptions), ranges_of(cut.events)
    assert (changes.start, changes.until, events.start, events.until) == (4, 5, 1, 4)
    opened = Store(folder)
    assert [each[1:] for each in opened.restore(2, changes.start)] == [
        ("late", b"delay > :limit", {"limit": 60, "raw": b"\xff"}),
        ("all", b"TRUE", {}),
    ]
    assert [each[1:] for each in opened.changes(4, 5)] == [("all", b"", {})]
    assert opened.parts(2) == [1 << 16, 2 << 16, 3 << 16]


@pytest.mark.parametrize("name", ["0.all", "0-2.changes", "2-4.changes"])
def test_a_lost_or_damaged_file_is_an_error(folder, name):
    folder[name] = folder[name][:-1]
    with pytest.raises(LogError, match=f"file {name} is damaged"):
        Store(folder).restore(2, 4)
    del folder[name]
    with pytest.raises(LogError, match="has lost some of its subscriptions"):
        Store(folder).restore(2, 4)


def test_a_later_format_and_another_querys_offset_are_refused(folder):
    folder["0.all"] = zlib.compress(msgspec.msgpack.encode([2, []]))
    with pytest.raises(LogError, match="is of version 2; run the release"):
        Store(folder).restore(2, 4)
    with pytest.raises(LogError, match="another kind of query"):
        Cut.read({"version": 1, "log_id": "x", "offset": 3})


def test_the_files_do_not_grow_with_the_history(monkeypatch):
    monkeypatch.setattr(store, "_MOST_FILES", 5)
    folder, standing = Folder(), {}
    kept = Store(folder)
    kept.restore(0, 0)
    for batch in range(40):
        kept.begin(batch, batch, standing.values(), len(standing))
        change = Change(batch, str(batch % 3), b"a = %d" % batch, {})
        kept.save_changes(batch, batch + 1, [change])
        kept.save_parts(batch, [1, 2])
        assert Store(folder).restore(batch, batch) == list(standing.values())
        assert len(folder) <= 7
        standing[change.id] = change
