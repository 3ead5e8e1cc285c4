"""On the driver: the events of one batch meet the slices, and their matches are committed."""

import bisect
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rbmq._connector import id_of
from spark_connector._exactly_once import MicroBatch, commit
from spark_connector._log_ranges import Range
from spark_connector._publishers import Destination
from spark_connector._serving.changes import Change, Rule
from spark_connector._serving.copies import Copies
from spark_connector._serving.executors import Core
from spark_connector._serving.placement import Placement, Slice
from spark_connector._serving.settings import Settings
from spark_connector._serving.slices import Step
from spark_connector._serving.store import Store
from spark_connector._serving.tasks import Outcome, Task

# Matches beyond this many bytes are committed in parts, which bounds the broker's stages. A replay
# must not divide a batch that was committed whole, so this can never be lowered.
MOST_PART_BYTES = 1 << 30
_PARTS = 8


@dataclass
class Totals:
    visits: int = 0
    """How many events the slices were sent, all together."""
    matches: int = 0
    work: float = 0
    waited: float = 0


class Batch:
    def __init__(
        self,
        settings: Settings,
        ids: MicroBatch,
        placement: Placement,
        copies: Copies,
        run: Callable[[Sequence[tuple[Core, Task]]], list[Outcome | None]],
        changes: Sequence[tuple[Change, Rule | None]],
    ) -> None:
        """`changes` take effect amid its events."""
        self._settings, self._ids, self._run = settings, ids, run
        self._placement, self._copies = placement, copies
        self._steps: dict[Slice, list[Step]] = defaultdict(list)
        guests = self._deal(changes)
        filters = {
            each: placement.filter_of(each, guests[each]) for each in placement.slices.values()
        }
        self._filters = {slice: where for slice, where in filters.items() if where != "FALSE"}
        self.totals = Totals()

    def deliver(self, ranges: Sequence[Range], store: Store) -> None:
        """Each part is a writer of its own, so the broker knows which ones a replay repeats."""
        ends = store.parts(self._ids.batch_id) or [sum(each.until - each.start for each in ranges)]
        start = 0
        while start < ends[-1]:
            part = bisect.bisect_right(ends, start)
            count = ends[part] - start
            most_bytes = MOST_PART_BYTES if count > 1 else math.inf
            destination = self._settings.destination._replace(name=f"matches-{part}")
            outcomes = self._match(_share(ranges, start, ends[part]), destination, most_bytes)
            if sum(each.size for each in outcomes) > most_bytes:
                pieces = min(_PARTS, count)
                ends[part:part] = [start + count * piece // pieces for piece in range(1, pieces)]
                store.save_parts(self._ids.batch_id, ends)
            else:
                self._commit(destination, outcomes)
                start = ends[part]

    def _deal(
        self, changes: Sequence[tuple[Change, Rule | None]]
    ) -> dict[Slice, list[tuple[str, Rule]]]:
        """A subscription stays in one slice until the batch ends, so its matches keep their order.

        Returns the rules that each slice has only during the batch.
        """
        guests: dict[Slice, list[tuple[str, Rule]]] = defaultdict(list)
        latest: dict[str, tuple[Slice, bytes | None]] = {}
        for change, rule in changes:
            if change.id not in latest:
                standing = self._placement.standing.get(change.id)
                if (first := standing.rule if standing else rule) is None:
                    continue
                slice = self._placement.slice_for(change.id, first)
                latest[change.id] = slice, first.compiled if standing else None
            (slice, before), after = latest[change.id], rule.compiled if rule else None
            latest[change.id] = slice, after
            self._steps[slice].append(Step(change.time, change.id, before, after))
            if rule:
                guests[slice].append((change.id, rule))
        return guests

    def _match(
        self, ranges: list[Range], destination: Destination, most_bytes: float
    ) -> list[Outcome]:
        settings, writer = self._settings, id_of(self._ids.query_id, destination.name)

        def task_for(slice: Slice, is_missing: bool) -> Task:
            update = self._copies.update_for(slice, is_missing=is_missing)
            events = settings.events._replace(where=self._filters[slice])
            steps = self._steps[slice]
            return Task(
                update, steps, events, ranges, destination, writer, settings.topic, most_bytes
            )

        slices = self._placement.slices
        waiting = [core for core, slice in slices.items() if slice in self._filters]
        outcomes: list[Outcome] = []
        is_again = False
        while waiting:
            results = self._run([(core, task_for(slices[core], is_again)) for core in waiting])
            outcomes += filter(None, results)
            waiting = [core for core, each in zip(waiting, results, strict=True) if each is None]
            is_again = True
        self.totals.work += sum(each.work for each in outcomes)
        self.totals.waited += sum(each.waited for each in outcomes) / len(slices)
        return outcomes

    def _commit(self, destination: Destination, outcomes: list[Outcome]) -> None:
        began = time.monotonic()
        commit(destination, self._ids, [each.staged for each in outcomes])
        self.totals.waited += time.monotonic() - began
        self.totals.visits += sum(each.events for each in outcomes)
        self.totals.matches += sum(each.staged.messages for each in outcomes if each.staged)
        self._placement.warm({id: count for each in outcomes for id, count in each.heat.items()})


def _share(ranges: Sequence[Range], start: int, stop: int) -> list[Range]:
    """The events from `start` to `stop`, counting through one shard after another."""
    shares = []
    for each in ranges:
        begin, until = each.start + max(0, start), min(each.until, each.start + stop)
        if begin < until:
            epoch = each.epoch if until == each.until else None
            shares.append(replace(each, start=begin, until=until, epoch=epoch))
        start, stop = start - (each.until - each.start), stop - (each.until - each.start)
    return shares
