"""The output of `rbmq sub --consumer`, which commits a message only once its bytes are out.

Bytes are out when a pipe's reader has read them, when a file has them on disk, or when anything
else has accepted them.
"""

import bisect
import contextlib
import itertools
import os
import select
import stat
import threading
import time
from collections import deque
from collections.abc import Iterator

import rbmq
from rbmq.cli._signals import GLANCE
from rbmq.cli._terminal import STDOUT, reader_has_left, say, unread_in, write_some
from rocketnet._core import PATIENCE, Deadline

_DRAIN_POLL = 0.005


class ConsumerOutput:
    """A thread commits, so that a write that blocks delays no commit, nor a disk sync any write."""

    def __init__(self, subscriber: rbmq.Subscriber) -> None:
        self._subscriber = subscriber
        mode = os.fstat(STDOUT).st_mode
        self._is_pipe, self._is_file = stat.S_ISFIFO(mode), stat.S_ISREG(mode)
        self._position = 0
        self._batches: deque[tuple[list[int], list[rbmq.Message]]] = deque()
        """For each that is not all out: the positions at which its lines end, and the messages."""
        self._uncommitted: dict[int | None, rbmq.Message] = {}
        """For each shard, its last message that is out, unless that has been committed."""
        self._noted = 0
        """How many messages of the first of `_batches` are known to be out."""
        self._is_done = threading.Event()
        self._committer = threading.Thread(target=self._keep_committing, daemon=True)
        self._fault: Exception | None = None
        self._committer.start()

    def write(self, lines: list[bytes], ending: bytes, batch: list[rbmq.Message]) -> Iterator[int]:
        """Writes a piece at a time, and yields how many lines it had. It may be left there."""
        start, data = self._position, memoryview(ending.join([*lines, b""]))
        sizes = (len(line) + len(ending) for line in lines)
        ends = list(itertools.accumulate(sizes, initial=start))[1:]
        self._batches.append((ends, batch))
        # A pipe takes so much whole or not at all, so the position is right while a write waits.
        most = select.PIPE_BUF if self._is_pipe else len(data)
        done = 0
        while done < len(lines):
            before, done = done, max(done + 1, bisect.bisect(ends, self._position + most))
            while self._position < ends[done - 1]:
                self._position += write_some(
                    data[self._position - start : ends[done - 1] - start][:most]
                )
            yield done - before

    def check(self) -> None:
        if self._fault:
            raise self._fault

    def await_reader(self) -> None:
        """Until a pipe is empty, or its reader has left."""
        silence: Deadline | None = Deadline(PATIENCE)
        while self._is_pipe and unread_in(STDOUT) and not reader_has_left():
            if silence and not silence.left():
                say("rbmq: waiting for the last messages to be read from stdout, to commit them")
                silence = None
            time.sleep(_DRAIN_POLL)

    def close(self) -> None:
        """Commits all that is out."""
        self._is_done.set()
        self._committer.join()
        try:
            self.check()
            self._commit(PATIENCE)
        except (rbmq.Error, OSError) as error:
            raise rbmq.Error(
                f"the last messages were not committed, and may be repeated: {error}"
            ) from None

    def _keep_committing(self) -> None:
        try:
            while not self._is_done.wait(GLANCE):
                with contextlib.suppress(TimeoutError):  # The broker is away.
                    self._commit(1)
        except (rbmq.Error, OSError) as error:
            self._fault = error

    def _commit(self, timeout: float) -> None:
        self._note_what_is_out()
        if not self._uncommitted:
            return
        if self._is_file:
            os.fdatasync(STDOUT)
        deadline = Deadline(timeout)
        for shard in list(self._uncommitted):
            # To the back first, so that a shard without a leader keeps no other from its turn.
            message = self._uncommitted[shard] = self._uncommitted.pop(shard)
            self._subscriber.commit(message, timeout=deadline.left())
            del self._uncommitted[shard]

    def _note_what_is_out(self) -> None:
        position = self._position  # First, so that a write in between makes it too low.
        position -= unread_in(STDOUT) if self._is_pipe else 0
        while self._batches:
            ends, batch = self._batches[0]
            count = bisect.bisect(ends, position)
            if count > self._noted:  # A batch is all of one shard.
                self._uncommitted[batch[0].shard] = batch[count - 1]
            if count < len(ends):
                self._noted = max(self._noted, count)
                return
            self._batches.popleft()
            self._noted = 0
