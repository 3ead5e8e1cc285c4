"""On the driver: what each executor has of its slices, and so what the next task must bring."""

import uuid
import weakref
from dataclasses import dataclass, field

from spark_connector._serving.placement import Placement, Slice
from spark_connector._serving.slices import Update, pack

# A new worker reads all the versions since the first, so their number is bounded.
_MOST_VERSIONS = 1_000
_FEWEST_CHANGES = 10_000


@dataclass
class _Copy:
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    first: int = 0
    version: int = -1
    room: int = -1
    """After this many more changes, it is cheaper to begin again with the whole slice."""


class Copies:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._copies = weakref.WeakKeyDictionary[Slice, _Copy]()
        self.sent = 0
        """How many subscriptions and cancellations have gone to the executors."""

    def trim(self) -> None:
        """While no event comes no task runs, and changes must not pile up for one."""
        for slice in self._placement.slices.values():
            if len(slice.unsent) > (copy := self._copies.setdefault(slice, _Copy())).room:
                slice.unsent, copy.room = {}, -1

    def update_for(self, slice: Slice, *, is_missing: bool = False) -> Update:
        """The caller runs a task with it."""
        copy = self._copies.setdefault(slice, _Copy())
        changes: list[tuple[str, bytes | None]] = list(slice.unsent.items())
        slice.unsent = {}
        copy.room -= len(changes)
        if is_missing or copy.room < 0 or copy.version - copy.first >= _MOST_VERSIONS:
            changes = list(self._placement.members_of(slice))
            copy.first, copy.room = copy.version + 1, max(2 * len(changes), _FEWEST_CHANGES)
        elif not changes:
            return Update(copy.name, copy.first, copy.version, None)
        copy.version += 1
        self.sent += len(changes)
        return Update(copy.name, copy.first, copy.version, pack(changes))
