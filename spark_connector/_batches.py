"""`mapInArrow`, with batches that fit an Arrow column however large the rows are.

An older Spark ends a batch only at a number of rows, so 10,000 rows of 215 KB pass the 2 GiB of a
column. That number belongs to the whole session, and is not ours to change. So a large row is
followed by as many null rows as its size is worth, which Spark counts and the task drops.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa
from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as f

from spark_connector._sessions import release_of

Transform = Callable[[Iterator[pa.RecordBatch]], Iterator[pa.RecordBatch]]

# From here on, Spark ends a batch at `spark.sql.execution.arrow.maxBytesPerBatch` too.
_COUNTS_BYTES = (4, 1)
_MOST_ROWS = "spark.sql.execution.arrow.maxRecordsPerBatch"
_MOST_BYTES = 128 << 20
_FIXED_SIZE = 8


def map_in_arrow(df: DataFrame, transform: Transform, schema: types.StructType | str) -> DataFrame:
    session = df.sparkSession
    if release_of(session.version) >= _COUNTS_BYTES:
        return df.mapInArrow(transform, schema)
    if (most_rows := int(session.conf.get(_MOST_ROWS) or 0)) <= 0:  # The user wants no limit.
        return df.mapInArrow(transform, schema)
    rows = df.select(f.struct("*").alias("row"))
    row, kind = rows["row"], rows.schema["row"].dataType
    nulls = (_size_of(row, kind) / max(1, _MOST_BYTES // most_rows)).cast("int")
    padded = rows.select(f.explode(f.concat(f.array(row), f.array_repeat(f.lit(None), nulls))))
    columns = padded.select(f.col("col").isNotNull(), "col.*")
    return columns.mapInArrow(lambda batches: transform(_unpadded(batches)), schema)


def _unpadded(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        is_row, rows = batch.column(0), batch.select(range(1, batch.num_columns))
        if is_row.true_count:
            yield rows.filter(is_row) if is_row.false_count else rows


def _size_of(column: Column, kind: types.DataType) -> Column:
    """About how many bytes it takes in Arrow, as a long that is never null."""
    size = zero = f.lit(0).cast("long")
    if isinstance(kind, types.StringType | types.BinaryType):
        size = f.octet_length(column)
    elif isinstance(kind, types.StructType):
        if len({name.lower() for name in kind.names}) < len(kind):  # Their names are ambiguous.
            kind = types.StructType(
                [types.StructField(f"_{at}", each.dataType) for at, each in enumerate(kind)]
            )
            column = column.cast(kind)
        sizes = (_size_of(column[field.name], field.dataType) for field in kind)
        size = functools.reduce(operator.add, sizes, zero)
    elif isinstance(kind, types.ArrayType):
        size = f.aggregate(
            column, zero, lambda total, each: total + _size_of(each, kind.elementType)
        )
    elif isinstance(kind, types.MapType):
        size = _size_of(f.map_keys(column), types.ArrayType(kind.keyType))
        size += _size_of(f.map_values(column), types.ArrayType(kind.valueType))
    return f.coalesce(size, zero) + _FIXED_SIZE
