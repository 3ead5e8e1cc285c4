"""On an executor: the steps of `match` that compile subscriptions and match events."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from rbmq import InvalidFilter
from rbmq._connector import Compiled, Matcher, UsageError, compile_filter, events_of

# One batch of results has about this many ids at most, however many its events match.
_MOST_IDS = 1 << 20
_LONGEST_REMEMBERED = 500
unpack_filter: Callable[[bytes], Compiled] = msgspec.msgpack.Decoder(
    tuple[
        int,
        tuple[tuple[int, int, int, str, str | None, tuple[Any, ...]], ...],
        tuple[tuple[tuple[Any, ...], tuple[Any, ...], bool], ...],
    ]
).decode


def _compile(where: str) -> bytes:
    return msgspec.msgpack.encode(compile_filter(where))


# Spark reuses its workers, and a stream brings the same subscriptions with every batch.
_remembered = functools.lru_cache(1 << 17)(_compile)


def compile_all(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        ids, compiled = batch.column("id"), []
        if ids.null_count:
            raise UsageError("a subscription's id is null; filter such rows out, or fill them")
        for row, where in enumerate(batch.column("text").to_pylist()):
            try:
                if where is None:
                    raise InvalidFilter("its where is null; to match every event, write TRUE")
                compiled.append(
                    (_remembered if len(where) < _LONGEST_REMEMBERED else _compile)(where)
                )
            except InvalidFilter as error:
                raise InvalidFilter(f"subscription {ids[row].as_py()!r}: {error}") from None
        yield pa.record_batch([ids, pa.array(compiled, pa.binary())], ["id", "compiled"])


def match_cells(
    batches: Iterable[pa.RecordBatch], names: Sequence[str], *, keeps_rows: bool
) -> Iterator[pa.RecordBatch]:
    """With `keeps_rows`, an event that carries its row is passed on even if nothing matches it."""
    cell, matcher, ids = None, Matcher(), []
    for step, run in _runs(batches):
        if step // 2 != cell:
            cell, matcher, ids = step // 2, Matcher(), [run.column("id")[:0]]
        if step % 2 == 0:
            ids.append(run.column("id"))
            for compiled in run.column("compiled").to_pylist():
                matcher.add(unpack_filter(compiled))
            continue
        if len(ids) > 1:
            ids = [pa.concat_arrays(ids)]
        for found in _match(matcher, ids[0], run, names):
            wanted = pc.greater(pc.list_value_length(found.column("ids")), 0)
            if keeps_rows:
                wanted = pc.or_(wanted, found.column("row").is_valid())
            yield found.filter(wanted)


def _runs(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, pa.RecordBatch]]:
    for batch in batches:
        runs, start = pc.run_end_encode(batch.column("step")), 0
        for step, end in zip(runs.values.to_pylist(), runs.run_ends.to_pylist(), strict=True):
            yield step, batch[start:end]
            start = end


def _match(
    matcher: Matcher, ids: pa.Array, run: pa.RecordBatch, names: Sequence[str]
) -> Iterator[pa.RecordBatch]:
    columns = {name: run.column(f"h{index}") for index, name in enumerate(names)}
    events, start = events_of(run.num_rows, columns), 0
    while start < run.num_rows:
        offsets, numbers = map(_integers, matcher.match_rows(events, start, _MOST_IDS))
        rows = run[start : start + len(offsets) - 1]
        lists = pa.ListArray.from_arrays(offsets.cast(pa.int32()), ids.take(numbers))
        yield pa.record_batch([rows["event"], rows["row"], lists], ["event", "row", "ids"])
        start += rows.num_rows


def _integers(data: bytes) -> pa.Array:
    return pa.Array.from_buffers(pa.int64(), len(data) // 8, [None, pa.py_buffer(data)])
