"""On the driver: the events of one batch meet the slices, and their matches are committed."""

import bisect
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from rbmq._connector import id_of
from spark_connector._exactly_once import MicroBatch, commit
from spark_connector._log_ranges import Range
from spark_connector._publishers import Destination
from spark_connector._serving.changes import Change, Rule
from spark_connector._serving.copies import Copies
from spark_connector._serving.executors import Core
from spark_connector._serving.parts import Part
from spark_connector._serving.placement import Placement, Slice
from spark_connector._serving.settings import Settings
from spark_connector._serving.slices import Step
from spark_connector._serving.store import Store
from spark_connector._serving.tasks import HASHES, Outcome, Task

# Matches beyond this many bytes are committed in parts, which bounds the broker's stages. A replay
# must not divide a batch that was committed whole, so this can never be lowered.
MOST_PART_BYTES = 1 << 30
_MOST_STAGED_PARTS = 4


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
        whole = Part(0, sum(each.until - each.start for each in ranges) * len(HASHES))
        ends, start = store.parts(self._ids.batch_id) or [whole.stop], 0
        while start < whole.stop:
            number = bisect.bisect_right(ends, start)
            part = Part(start, ends[number])
            destination = self._settings.destination._replace(name=f"matches-{number}")
            if (outcomes := self._match(part, ranges, destination)) is None:
                ends[number:number] = part.divisions()
                store.save_parts(self._ids.batch_id, ends)
            else:
                self._commit(destination, outcomes)
                start = part.stop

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
        self, part: Part, ranges: Sequence[Range], destination: Destination
    ) -> list[Outcome] | None:
        """None if the part has too many matches for one commit."""
        most = MOST_PART_BYTES if part.divisions() else math.inf
        writer = id_of(self._ids.query_id, destination.name)

        def task_for(core: Core, most_staged: float, is_missing: bool) -> Task:
            slice = self._placement.slices[core]
            return Task(
                self._copies.update_for(slice, is_missing=is_missing),
                self._steps[slice],
                self._settings.events._replace(where=self._filters[slice]),
                part.share_of(ranges),
                destination,
                writer,
                self._settings.topic,
                part.hashes,
                most_staged,
                most,
            )

        cores = [core for core, slice in self._placement.slices.items() if slice in self._filters]
        # What is staged for a part that turns out too large must not grow with the slices.
        share = most * min(1, _MOST_STAGED_PARTS / max(1, len(cores)))
        outcomes = self._run_all(cores, partial(task_for, most_staged=share))
        if sum(each.size for each in outcomes.values()) > most:
            return None
        unstaged = [core for core, each in outcomes.items() if each.size > share]
        outcomes |= self._run_all(unstaged, partial(task_for, most_staged=most))
        return list(outcomes.values())

    def _run_all(self, cores: list[Core], task_for: Callable[..., Task]) -> dict[Core, Outcome]:
        """A task that finds its slice missing runs again, and then brings all of it."""
        outcomes: dict[Core, Outcome] = {}
        is_missing = False
        while waiting := [core for core in cores if core not in outcomes]:
            results = self._run([(core, task_for(core, is_missing=is_missing)) for core in waiting])
            outcomes |= {core: each for core, each in zip(waiting, results, strict=True) if each}
            is_missing = True
        for each in outcomes.values():
            self.totals.work += each.work
            self.totals.waited += each.waited / len(self._placement.slices)
        return outcomes

    def _commit(self, destination: Destination, outcomes: list[Outcome]) -> None:
        began = time.monotonic()
        commit(destination, self._ids, [each.staged for each in outcomes])
        self.totals.waited += time.monotonic() - began
        self.totals.visits += sum(each.events for each in outcomes)
        self.totals.matches += sum(each.staged.messages for each in outcomes if each.staged)
        self._placement.warm({id: count for each in outcomes for id, count in each.heat.items()})
