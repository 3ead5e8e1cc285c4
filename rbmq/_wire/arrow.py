"""Between Arrow batches and records. Importing this imports pyarrow."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from rbmq._wire.headers_column import encode_json, encode_pairs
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
SHARDED_SCHEMA = SCHEMA.append(pa.field("shard", pa.int32()))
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


def _find(batch: pa.RecordBatch, name: str) -> pa.Array:
    count = batch.schema.names.count(name)
    if count != 1:
        raise UsageError(
            f"the batch has {count or 'no'} column{'s' * bool(count)} named {name!r}; "
            f"its columns are {batch.schema.names}"
        )
    return batch.column(name)


def _readable(array: pa.Array, name: str) -> pa.Array:
    layout = _layout_for(array.type)
    if layout is None:
        raise UsageError(
            f"the column {name!r} has the type {array.type}; "
            "cast it to a string; or, for a header, to binary, a number or a boolean, or drop it"
        )
    try:
        return array if array.type == layout else array.cast(layout)
    except pa.ArrowException as error:
        raise UsageError(f"the column {name!r} does not fit {layout}: {error}") from None


def _header(array: pa.Array, name: str) -> pa.Array:
    array = _readable(array, name)
    try:
        array.validate(full=True)
    except pa.ArrowInvalid as error:
        # Subscribers would get replacement characters.
        raise UsageError(
            f"the column {name!r} has text that is not UTF-8 ({error}); cast it to binary"
        ) from None
    return array


def _required(batch: pa.RecordBatch, name: str) -> pa.Array:
    array = _readable(_find(batch, name), name)
    if array.type not in _TEXT:
        kind = batch.schema.field(name).type
        raise UsageError(f"the column {name!r} has the type {kind}; cast it to string or binary")
    if array.null_count:
        raise UsageError(f"the column {name!r} has a null; filter such rows out, or fill them")
    return array


def _holds_pairs(kind: pa.DataType) -> bool:
    """Kafka's form is a list of structs, each a key and a value."""
    if not (pa.types.is_list(kind) or pa.types.is_large_list(kind)):
        return False
    if not pa.types.is_struct(pair := kind.value_type):
        return bool(pa.types.is_null(pair))
    names = [field.name.lower() for field in pair]
    return names == ["key", "value"] and _layout_for(pair[0].type) in _TEXT


def _copied_headers(array: pa.Array) -> pa.Array | None:
    """The column `headers`, encoded as in a record. None if it has no header."""
    kind = array.type
    if pa.types.is_map(kind):
        array = array.view(pa.list_(kind.field(0)))
    if array.null_count == len(array):
        return None
    if _layout_for(kind) in _TEXT:
        offsets, cells = encode_json(_readable(array, "headers"))
    elif _holds_pairs(array.type):
        import pyarrow.compute as pc  # It is slow to load.

        pairs = array.flatten()
        if pairs.null_count == len(pairs):
            return None
        names, values = (_header(part, "headers") for part in pairs.flatten())
        ends = pc.cumulative_sum(array.value_lengths().fill_null(0).cast(pa.int64()))
        offsets, cells = encode_pairs(ends, names, values)
    else:
        raise UsageError(
            f"the column 'headers' has the type {kind}; make it JSON text, a map, or a list of "
            "structs of a key and a value, or drop it"
        )
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(cells)]
    return pa.Array.from_buffers(pa.large_binary(), len(array), buffers) if cells else None


def _rows(batch: pa.RecordBatch, with_topics: bool, names: list[str]) -> Rows:
    implied = [name for name in batch.schema.names if name not in names]
    if has_key := "key" in implied:
        names = [*names, "key"]
    return Rows(
        _required(batch, "value"),
        _required(batch, "topic") if with_topics else None,
        {name: _header(_find(batch, name), name) for name in names},
        _copied_headers(_find(batch, "headers")) if "headers" in implied else None,
        key_must_agree=has_key,
    )


def rows_of(data: Any, with_topics: bool, header_columns: Iterable[str]) -> list[Rows]:
    if not isinstance(data, pa.RecordBatch | pa.Table):
        raise TypeError(f"expected a pyarrow RecordBatch or Table, not {type(data).__name__}")
    names = [header_columns] if isinstance(header_columns, str) else list(header_columns)
    batches = data.to_batches() if isinstance(data, pa.Table) else [data]
    return [_rows(batch, with_topics, names) for batch in batches]


def events_of(count: int, columns: Mapping[str, pa.Array]) -> Rows:
    """For a `Matcher`: each column is a header, and a null is a header that is missing."""
    headers = {name: _readable(array, name) for name, array in columns.items()}
    return Rows(pa.nulls(count, pa.bool_()), None, headers)


def _array(kind: pa.DataType, count: int, cells: Cells, valid: pa.Buffer | None = None) -> pa.Array:
    buffers = [valid, pa.py_buffer(cells.offsets), pa.py_buffer(cells.values)]
    return pa.Array.from_buffers(kind, count, buffers)


def cells_of(columns: Columns) -> tuple[pa.Array, pa.Array, pa.Array]:
    """The topics, the values, and the headers as records hold them, which `Rows` can copy."""
    count = columns.count
    headers = pa.repeat(pa.scalar(b""), count)
    if columns.headers.values:
        headers = _array(pa.binary(), count, columns.headers)
    topics = _array(pa.string(), count, columns.topics)
    return topics, _array(pa.binary(), count, columns.values), headers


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


def batch_of(columns: Columns, *, is_sharded: bool = False) -> pa.RecordBatch:
    count = columns.count
    arrays = [
        _array(pa.string(), count, columns.topics),
        _array(pa.binary(), count, columns.values),
        _headers(columns),
        _numbers("offset", count, columns.offsets),
        _numbers("timestamp", count, columns.times),
    ]
    if is_sharded:
        arrays.append(pa.repeat(pa.scalar(columns.shard, pa.int32()), count))
    return pa.RecordBatch.from_arrays(arrays, schema=SHARDED_SCHEMA if is_sharded else SCHEMA)


def table_of(batches: Iterable[pa.RecordBatch], *, is_sharded: bool = False) -> pa.Table:
    return pa.Table.from_batches(batches, SHARDED_SCHEMA if is_sharded else SCHEMA)
