"""On the driver: what lasts from one batch to the next, and the steps of each."""

import bisect
import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

import rbmq
from spark_connector._exactly_once import MicroBatch
from spark_connector._log_ranges import Range
from spark_connector._serving.batch import Batch, Totals
from spark_connector._serving.changes import Change, Rule, compile_change, read_changes
from spark_connector._serving.copies import Copies
from spark_connector._serving.cuts import Cut, ranges_of
from spark_connector._serving.executors import Core, Executors
from spark_connector._serving.placement import Placement
from spark_connector._serving.policy import Policy, Sample, load_of
from spark_connector._serving.settings import Settings
from spark_connector._serving.store import Folder, Store
from spark_connector._serving.tasks import run_task

_log = logging.getLogger("spark_connector")
_REPORT = (
    "batch %(batch)d: %(events)d events, %(changes)d changes, %(matches)d matches; "
    "%(subscriptions)d subscriptions in %(slices)d slices on %(executors)d executors; "
    "load %(load).2f, delay %(delay).2f s"
)
# With more bytes of filters than this, a job compiles them sooner than the driver does.
_MOST_COMPILED_HERE = 100_000
_MOST_WARNINGS = 100
# Seconds for which a slow subscriber to the errors can hold a batch up.
_PATIENCE = 5


class Service:
    def __init__(
        self, settings: Settings, executors: Executors, open_folder: Callable[[str], Folder]
    ) -> None:
        """`open_folder` takes a path within the checkpoint."""
        self._settings, self._executors, self._open_folder = settings, executors, open_folder
        self._policy = Policy(settings.scale) if settings.scale else None
        self._placement = Placement(by_content=settings.by_content)
        self._copies = Copies(self._placement)
        self._store: Store | None = None
        self._between_batches = threading.Lock()
        self._requested: int | None = None
        self._ended = time.monotonic()

    def serve(self, ids: MicroBatch, cut: Cut) -> None:
        with self._between_batches:
            self._serve(ids, cut)

    def rescale(self) -> None:
        """From another thread, since no batch runs while no event comes."""
        assert self._policy is not None
        with self._between_batches:
            present = len(self._executors.ids())
            wanted = self._policy.wanted(time.monotonic(), present)
            # Those that have been asked for may be slow to come. Any others are replaced if lost.
            if self._requested is None or wanted < present or wanted > self._requested:
                if wanted != present:
                    _log.info("going from %d executors to %d", present, wanted)
                self._executors.resize(wanted)
                self._requested = wanted

    def _serve(self, ids: MicroBatch, cut: Cut) -> None:
        placement, copies = self._placement, self._copies
        copies.sent = 0
        store, changes = self._changes_in(ids, ranges_of(cut.subscriptions))
        oldest = math.inf if cut.oldest is None else cut.oldest
        early = bisect.bisect_right(changes, oldest, key=lambda each: each[0].time)
        for change, rule in changes[:early]:
            placement.apply(change, rule)
        cores = self._executors.cores() or list(placement.slices) or [Core(None, None, 0)]
        placement.arrange(cores)

        run = partial(self._executors.run, run_task)
        batch = Batch(self._settings, ids, placement, copies, run, changes[early:])
        batch.deliver(ranges_of(cut.events), store)
        delay = max(0.0, time.time() - (oldest - cut.skew) / 1e6)
        for change, rule in changes[early:]:
            placement.apply(change, rule)
        copies.trim()
        self._note(ids, cut, batch.totals, len(changes), delay)

    def _changes_in(
        self, ids: MicroBatch, ranges: Sequence[Range]
    ) -> tuple[Store, list[tuple[Change, Rule | None]]]:
        start, until = sum(each.start for each in ranges), sum(each.until for each in ranges)
        if (store := self._store) is None:
            store = self._store = Store(self._open_folder(f"matching/{ids.query_id}"))
            for change, rule in self._compiled(store.restore(ids.batch_id, start)):
                self._placement.apply(change, rule)
        standing = self._placement.standing
        store.begin(ids.batch_id, start, (each.change for each in standing.values()), len(standing))
        if start == until:
            return store, []
        # A replay takes them from the checkpoint, because the log may have let some go.
        if (saved := store.changes(start, until)) is not None:
            return store, self._compiled(saved)
        changes = self._compiled(read_changes(self._settings.subscriptions, ranges))
        store.save_changes(start, until, [change for change, _ in changes])
        return store, changes

    def _compiled(self, changes: list[Change]) -> list[tuple[Change, Rule | None]]:
        """A bad subscription is reported, and becomes a cancellation."""
        compile_one = partial(compile_change, self._settings.topic)
        if (size := sum(each.size for each in changes)) > _MOST_COMPILED_HERE:
            results = self._executors.map(compile_one, changes, size)
        else:
            results = list(map(compile_one, changes))
        compiled, problems = [], []
        for change, result in zip(changes, results, strict=True):
            if isinstance(result, str):
                problems.append((change.id, result))
                change, result = change._replace(where=b"", context={}), None
            compiled.append((change, result))
        if problems:
            _report_problems(self._settings, problems)
        return compiled

    def _note(self, ids: MicroBatch, cut: Cut, totals: Totals, changes: int, delay: float) -> None:
        placement, now = self._placement, time.monotonic()
        work = totals.work / len(placement.slices)
        if self._policy and cut.oldest is not None:
            self._policy.note(Sample(now, work, totals.waited, delay))
        figures = {
            "batch": ids.batch_id,
            "events": cut.count_events(),
            "changes": changes,
            "matches": totals.matches,
            "subscriptions": len(placement.standing),
            "slices": len(placement.slices),
            "executors": len({core.executor for core in placement.slices}),
            "load": load_of(work, totals.waited, now - self._ended),
            "delay": delay,
            "work": totals.work,
            "visits": totals.visits,
            "sent": self._copies.sent,
        }
        self._ended = now
        _log.info(_REPORT, figures)


def _report_problems(settings: Settings, problems: list[tuple[str, str]]) -> None:
    for id, problem in problems[:_MOST_WARNINGS]:
        _log.warning("the subscription %r matches nothing: %s", id, problem)
    if len(problems) > _MOST_WARNINGS:
        _log.warning("%d more subscriptions match nothing", len(problems) - _MOST_WARNINGS)
    address, config, _, token = settings.destination
    try:
        publisher = rbmq.Publisher(address, config=config, token=token)
        try:
            for id, problem in problems:
                with contextlib.suppress(ValueError):  # The topic is too long.
                    publisher.publish(f"{settings.topic}-errors.{id}", problem, timeout=_PATIENCE)
        finally:
            publisher.close(timeout=_PATIENCE)
    except (rbmq.Error, TimeoutError) as error:
        _log.warning("cannot publish what is wrong with those subscriptions: %s", error)
