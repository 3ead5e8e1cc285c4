"""A log's epochs, which are kept as the names of empty files beside its messages."""

import os
import re
from pathlib import Path

from rbmq._wire.files import explained
from rbmq._wire.history import History
from rbmq.broker._logs.log import Log

_NAME = re.compile(r"([0-9]{20})\.([0-9a-f]{16})\.epoch")


def stored_epochs(folder: Path) -> dict[tuple[int, str], str]:
    """The name of each one's file, by its first offset and its id, in order."""
    names = sorted(os.listdir(folder))
    return {(int(at[1]), at[2]): at[0] for name in names if (at := _NAME.fullmatch(name))}


def read_epochs(log: Log, folder: Path) -> list[tuple[int, str]]:
    """Those that have a message left."""
    stats = log.stats()
    epochs = [each for each in stored_epochs(folder) if each[0] < stats.next_offset]
    # The message before the oldest still counts, since a reader can resume after it.
    while len(epochs) > 1 and epochs[1][0] < stats.first_offset:
        del epochs[0]
    if (epochs[0][0] if epochs else stats.next_offset) >= max(1, stats.first_offset):
        epochs.insert(0, (0, log.id))  # for the messages that were stored without an epoch
    return epochs


def begin_epoch(log: Log, folder: Path) -> History:
    """For a log that has just been opened. It forgets the epochs that have no message left."""
    with explained(f"open the log {folder.name!r}"):
        epochs = read_epochs(log, folder)
        for epoch, name in stored_epochs(folder).items():
            if epoch not in epochs:
                (folder / name).unlink()
    epochs.append((log.stats().next_offset, os.urandom(8).hex()))
    log.begin_epoch(epochs[-1][1])
    return History(log.id, tuple(epochs))
