"""What a group of workers is, apart from how far it has come."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import msgspec
from msgspec.structs import replace

from rbmq._wire.errors import LogError
from rbmq._wire.patterns import lies_within, summary_of
from rbmq._wire.protocol import Join

Selection: TypeAlias = frozenset[tuple[str, str | None]]
"""Patterns, each with its filter."""
_MOST_FORMER = 1000
_ACK_WAIT = 30.0


class Pulling(msgspec.Struct, frozen=True):
    """What a group has if a NATS client has made it, or changed it, as a pull consumer."""

    ack_wait: float | None = None
    max_ack_pending: int | None = None
    created: float = 0
    shown: dict[str, Any] = {}
    """The rest of its config, which is only told back."""


class Terms(msgspec.Struct, frozen=True):
    name: str
    owner: str | None
    """The first user that joined it. None while the broker has had no users."""
    selection: Selection
    ordered: bool
    max_attempts: int
    ack_timeout: float | None
    former: Selection = frozenset()
    """Before `former_until`, the jobs that only this matches wait for a worker that wants them."""
    former_until: int = 0
    workers: frozenset[str] = frozenset()
    """Those that may have jobs, so that the next broker waits for them."""
    pulling: Pulling = Pulling()

    @property
    def ack_wait(self) -> float:
        """What `ack_timeout` is for NATS clients."""
        return self.pulling.ack_wait or self.ack_timeout or _ACK_WAIT

    def joined_by(self, request: Join) -> "Terms":
        return replace(
            self,
            ordered=request.ordered,
            max_attempts=request.max_attempts,
            ack_timeout=request.ack_timeout,
        )

    def selecting(self, selection: Selection, floor: int, end: int) -> "Terms":
        """`floor` is the group's, and `end` the log's."""
        former = (
            self.selection | (self.former if floor < self.former_until else set())
        ) - selection
        if floor < end and len(former) > _MOST_FORMER:
            raise LogError(
                f"the group {self.name!r} has unfinished jobs for over {_MOST_FORMER:,} patterns "
                "that it would give up; finish those first, or use a new group"
            )
        return replace(self, selection=selection, former=former, former_until=end)


def takes_all(selection: Selection, topics: Sequence[str]) -> bool:
    patterns = [pattern for pattern, where in selection if where is None]
    return all(lies_within(topic, patterns) for topic in topics)


def describe(selection: Selection) -> str:
    patterns = summary_of(sorted({pattern for pattern, _ in selection}))
    filters = sorted({where for _, where in selection if where is not None})
    return f"{patterns} where {filters[0][:100]!r}" if filters else patterns
