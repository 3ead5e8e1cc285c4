"""Between Arrow batches and records. Importing this imports pyarrow."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from rbmq._wire.rows import LAYOUTS, Cells, Columns, Rows
from rocketnet._core import UsageError

try:
    import pyarrow as pa
except ImportError as error:
    raise ImportError("Arrow needs pyarrow: install rocketbufs with its `arrow` extra") from error

SCHEMA = pa.schema(
    [
        ("topic", pa.string()),
        ("value", pa.binary()),
        ("headers", pa.string()),
        ("offset", pa.int64()),
        ("timestamp", pa.timestamp("us", tz="UTC")),
    ]
)
_ENCODER = msgspec.json.Encoder()
_TEXT = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def _layout_for(kind: pa.DataType) -> pa.DataType | None:
    """The type that C reads a column of this type as."""
    if pa.types.is_dictionary(kind):
        return _layout_for(kind.value_type)
    if str(kind) in LAYOUTS:
        return kind
    if pa.types.is_integer(kind):
        return pa.int64()
    if pa.types.is_floating(kind):
        return pa.float64()
    if pa.types.is_string_view(kind) or pa.types.is_null(kind):
        return pa.large_string()
    if pa.types.is_binary_view(kind) or pa.types.is_fixed_size_binary(kind):
        return pa.large_binary()
    return None


def _column(batch: pa.RecordBatch, name: str) -> pa.Array:
    count = batch.schema.names.count(name)
    if count != 1:
        raise UsageError(
            f"the batch has {count or 'no'} column{'s' * bool(count)} named {name!r}; "
            f"its columns are {batch.schema.names}"
        )
    array = batch.column(name)
    layout = _layout_for(array.type)
    if layout is None:
        raise UsageError(
            f"the column {name!r} has the type {array.type}; "
            "cast it to a string, or for a header to binary, a number or a boolean"
        )
    try:
        return array if array.type == layout else array.cast(layout)
    except pa.ArrowException as error:
        raise UsageError(f"the column {name!r} does not fit {layout}: {error}") from None


def _required(batch: pa.RecordBatch, name: str) -> pa.Array:
    array = _column(batch, name)
    if array.type not in _TEXT:
        kind = batch.schema.field(name).type
        raise UsageError(f"the column {name!r} has the type {kind}; cast it to string or binary")
    if array.null_count:
        raise UsageError(f"the column {name!r} has a null; filter such rows out, or fill them")
    return array


def rows_of(data: Any, with_topics: bool, header_columns: Iterable[str]) -> list[Rows]:
    if not isinstance(data, pa.RecordBatch | pa.Table):
        raise TypeError(f"expected a pyarrow RecordBatch or Table, not {type(data).__name__}")
    names = [header_columns] if isinstance(header_columns, str) else list(header_columns)
    return [
        Rows(
            _required(batch, "value"),
            _required(batch, "topic") if with_topics else None,
            {name: _column(batch, name) for name in names},
        )
        for batch in (data.to_batches() if isinstance(data, pa.Table) else [data])
    ]


def events_of(count: int, columns: Mapping[str, pa.Array]) -> Rows:
    """For a `Matcher`: each column is a header, and a null is a header that is missing."""
    batch = pa.record_batch(dict(columns))
    headers = {name: _column(batch, name) for name in columns}
    return Rows(pa.nulls(count, pa.bool_()), None, headers)


def _array(kind: pa.DataType, count: int, cells: Cells, valid: pa.Buffer | None = None) -> pa.Array:
    buffers = [valid, pa.py_buffer(cells.offsets), pa.py_buffer(cells.values)]
    return pa.Array.from_buffers(kind, count, buffers)


def _headers(columns: Columns) -> pa.Array:
    if (headers := columns.headers_as_json(_ENCODER.encode)) is None:
        return pa.nulls(columns.count, pa.string())
    validity, cells = headers
    return _array(pa.string(), columns.count, cells, pa.py_buffer(validity))


def _numbers(name: str, count: int, values: bytes | None) -> pa.Array:
    kind = SCHEMA.field(name).type
    if values is None:
        return pa.nulls(count, kind)
    return pa.Array.from_buffers(kind, count, [None, pa.py_buffer(values)])


def batch_of(columns: Columns) -> pa.RecordBatch:
    count = columns.count
    arrays = [
        _array(pa.string(), count, columns.topics),
        _array(pa.binary(), count, columns.values),
        _headers(columns),
        _numbers("offset", count, columns.offsets),
        _numbers("timestamp", count, columns.times),
    ]
    return pa.RecordBatch.from_arrays(arrays, schema=SCHEMA)
