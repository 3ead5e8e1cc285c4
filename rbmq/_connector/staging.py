"""Batches that reach a log whole and once: any number of publishers stage messages at the broker,
and one commit then appends those of the stages that it names."""

import hashlib
import os
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from rbmq._client.admin import Admin
from rbmq._client.channel import Channel
from rbmq._client.publisher import Publisher
from rbmq._wire.admin_requests import Apply, Include
from rbmq._wire.errors import LogError
from rbmq._wire.protocol import Ok
from rbmq._wire.rows import Rows
from rocketnet._core import ConfigLike

if TYPE_CHECKING:
    import pyarrow

# Starts the id of an attempt that tells its time. Other clients' ids may be random throughout.
_TIMED = "b4"


def id_of(*names: str | None) -> str:
    """The id of a writer or a run that goes by these names. It is the same in every release."""
    digest = hashlib.blake2b(digest_size=8)
    for name in names:
        digest.update(b"-" if name is None else b"%d:%b" % (len(name.encode()), name.encode()))
    return digest.hexdigest()


def _new_attempt() -> str:
    """A log keeps this id with the batch, so it also records when the batch was committed."""
    return f"{_TIMED}{time.time_ns() // 1_000_000:011x}{os.urandom(2).hex()[:3]}"


def _time_of(attempt: str | None) -> int | None:
    """In milliseconds since 1970, by the clock of whoever made the attempt."""
    return int(attempt[2:13], 16) if attempt and attempt.startswith(_TIMED) else None


class Staged(NamedTuple):
    """A stage that was flushed: how many messages it has, and the topic of one of them."""

    stage: str
    messages: int
    topic: str


class StagePublisher(Publisher):
    """Publishes to a new stage of `writer`, which subscribers and readers do not see."""

    def __init__(
        self,
        address: str,
        writer: str,
        *,
        config: ConfigLike = None,
        name: str | None = None,
        token: str | None = None,
        give_up_after: float | None = None,
    ) -> None:
        self._configure(address, config, name, token, give_up_after, None)
        self.stage = self._hello.stage = f"{writer}-{os.urandom(16).hex()}"
        self._connect(10)

    def publish_cells(
        self, topics: "pyarrow.Array", values: "pyarrow.Array", headers: "pyarrow.Array"
    ) -> None:
        """Takes arrays as `cells_of` gives them."""
        rows = Rows(values, topics, {}, headers)
        for is_dry in (True, False):
            self._put_rows(rows, None, 0, rows.count, None, is_dry, None, False)


class Committer(Admin):
    """Commits stages. It gives up on a broker that has been gone for `patience` seconds."""

    def __init__(
        self, address: str, patience: float, *, config: ConfigLike = None, token: str | None = None
    ) -> None:
        super().__init__(address, config=config, token=token)
        self._session.limit_patience(patience)

    def commit(
        self,
        writer: str,
        run: str,
        batch: int,
        stages: Iterable[Staged],
        planned_at: Callable[[], int | None] | None = None,
    ) -> bool:
        """Returns False if it discarded the stages, because an earlier run committed that batch.

        It returns once the log is synced and the messages are routed to live subscribers. The
        writer's other stages are discarded. There is one stage at least.

        `planned_at()` is when the batch was first planned, in milliseconds since 1970. If that is
        after the earlier commit, this is another batch under the same number, and an error.
        """
        stages = list(stages)
        total = sum(each.messages for each in stages)
        apply = Apply(writer, batch, run, _new_attempt(), stages[0].topic, total)
        answers: list[Ok] = []

        def send(channel: Channel) -> None:
            answers[:] = channel.call([*(Include(each.stage) for each in stages), apply])

        self._run(send)
        answer = answers[-1]
        committed = _time_of(answer.attempt)
        if committed and planned_at and (planned_at() or 0) > committed:
            raise LogError(
                f"batch {batch} was planned after this query committed a batch {batch}, so its "
                "checkpoint has lost its offsets; delete all of the checkpoint to start anew"
            )
        return not answer.replayed
