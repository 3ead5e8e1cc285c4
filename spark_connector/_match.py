"""`match`: which subscriptions each event is for, worked out on the executors.

The job has the three stages of StreamHub (Barazzutti et al., 2013). The access point deals the
subscriptions into slices and the events into lanes, and sends each to every cell that it is in.
Each cell matches one lane against one slice. The exit point merges the ids of each event.
"""

import math
import operator

from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as f

from rbmq._connector import UsageError
from spark_connector._batches import map_in_arrow
from spark_connector._cells import compile_all, match_cells
from spark_connector._columns import Names, can_be_header, column_at, header_of, numbered
from spark_connector._sessions import context_of

RESULT = "subscription_ids"
_SLICE_SIZE = 250_000
_MOST_SLICES = 10_000
# Cells are spread by a hash, so with as many partitions as cells many would share one.
_PARTITIONS_PER_CELL = 4


def match(events: DataFrame, subscriptions: DataFrame, *, slices: int | None = None) -> DataFrame:
    """The events that some subscription matches, each with their sorted ids in `subscription_ids`.

    `subscriptions` has the columns `id` and `where`, a filter to which each column of `events` is a
    header. `slices` splits them so that no executor holds them all; the default is one for every
    250,000. They are read twice, once before this returns, and the events once.
    """
    _check(events, subscriptions, slices)
    wishes = _wishes(subscriptions)
    count, names = _survey(wishes, events.columns)
    slices = slices or max(1, math.ceil(count / _SLICE_SIZE))
    cores = _parallelism(events)
    lanes = math.ceil(cores / slices)

    dealt_events = _deal_events(events, names, slices, lanes)
    dealt = _deal_wishes(wishes.repartition(cores), slices, lanes).unionByName(
        dealt_events, allowMissingColumns=True
    )
    # A cell's subscriptions are at its even step, and so come before its events.
    cells = dealt.repartition(_PARTITIONS_PER_CELL * slices * lanes, f.shiftright("step", 1))
    schema = types.StructType(
        [
            types.StructField("event", types.LongType()),
            types.StructField("row", dealt_events.schema["row"].dataType),
            types.StructField("ids", types.ArrayType(wishes.schema["id"].dataType)),
        ]
    )
    found = map_in_arrow(
        cells.sortWithinPartitions("step"),
        lambda batches: match_cells(batches, names, keeps_rows=slices > 1),
        schema,
    )
    if slices > 1:
        found = found.groupBy("event").agg(
            f.first("row", ignorenulls=True).alias("row"),
            f.flatten(f.collect_list("ids")).alias("ids"),
        )
    matched = found.where(f.size("ids") > 0).select("row.*", f.sort_array(f.array_distinct("ids")))
    return matched.toDF(*events.columns, RESULT)


def _check(events: DataFrame, subscriptions: DataFrame, slices: int | None) -> None:
    if events.isStreaming or subscriptions.isStreaming:
        raise UsageError("match takes plain DataFrames; for a stream, call it in foreachBatch")
    if Names.of(events).find(RESULT) is not None:
        raise UsageError(f"the events have a column {RESULT!r} already; rename or drop it")
    if slices is not None and not 1 <= operator.index(slices) <= _MOST_SLICES:
        raise UsageError(f"slices is None, or from 1 to {_MOST_SLICES:,}, not {slices}")


def _wishes(subscriptions: DataFrame) -> DataFrame:
    names = Names.of(subscriptions)
    (ids, id_type), (wheres, where_type) = (
        column_at(subscriptions.schema, names.require(name)) for name in ("id", "where")
    )
    if not isinstance(id_type, types.AtomicType):
        raise UsageError(f"column 'id' is {id_type.simpleString()}; make it a number or a string")
    if not isinstance(where_type, types.StringType):
        raise UsageError(f"column 'where' is {where_type.simpleString()}, but must be string")
    return numbered(subscriptions).select(ids.alias("id"), wheres.alias("text"))


def _survey(wishes: DataFrame, columns: list[str]) -> tuple[int, list[str]]:
    """How many subscriptions there are, and the columns that any of them may be asking about."""
    names = list(dict.fromkeys(columns))
    mentions = (f.bool_or(f.col("text").contains(name.replace('"', '""'))) for name in names)
    ((count, *mentioned),) = wishes.agg(f.count("*"), *mentions).collect()
    return count, [
        name for name, is_mentioned in zip(names, mentioned, strict=True) if is_mentioned
    ]


def _parallelism(df: DataFrame) -> int:
    session = df.sparkSession
    if context := context_of(session):
        return context.defaultParallelism
    return int(session.conf.get("spark.sql.shuffle.partitions") or 1)  # Spark Connect


def _each_below(count: int) -> Column:
    return f.explode(f.sequence(f.lit(0), f.lit(count - 1)))


def _deal_wishes(wishes: DataFrame, slices: int, lanes: int) -> DataFrame:
    schema = types.StructType(
        [
            types.StructField("id", wishes.schema["id"].dataType),
            types.StructField("compiled", types.BinaryType()),
        ]
    )
    own_slice = f.pmod(f.xxhash64("id", "compiled"), f.lit(slices))
    return (
        map_in_arrow(wishes, compile_all, schema)
        .withColumn("lane", _each_below(lanes))
        .select((2 * (own_slice * lanes + f.col("lane"))).alias("step"), "id", "compiled")
    )


def _deal_events(events: DataFrame, names: list[str], slices: int, lanes: int) -> DataFrame:
    headers = [_header(events.schema, name).alias(f"h{index}") for index, name in enumerate(names)]
    header_names = [f"h{index}" for index in range(len(names))]
    keyed = numbered(events).select(f.struct("*").alias("row"), *headers)
    keyed = keyed.withColumn("key", f.xxhash64(f.lit(0), *header_names))
    # A task that runs again may see its rows in another order. Sorted, they get the same numbers,
    # but for rows with equal headers, which match alike and share a lane.
    if slices > 1:
        keyed = keyed.sortWithinPartitions("key")
    cell = f.col("slice") * lanes + f.pmod("key", f.lit(lanes))
    return (
        keyed.withColumn("event", f.monotonically_increasing_id())
        .withColumn("slice", _each_below(slices))
        .select(
            (2 * cell + 1).alias("step"),
            "event",
            f.when(f.col("slice") == 0, f.col("row")).alias("row"),
            *header_names,
        )
    )


def _header(schema: types.StructType, name: str) -> Column:
    """What the sink would send as that header, if it could."""
    position = Names(schema, case_sensitive=True).require(name)
    column, kind = column_at(schema, position)
    if isinstance(kind, types.DecimalType):
        return column.cast("double")
    if can_be_header(kind):
        return header_of(schema, position)
    return f.when(column.isNotNull(), math.nan)  # It is there, but compares with nothing.
