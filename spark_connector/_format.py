"""`format("rbmq")`: hands Spark the reader or the writer that it asks for."""

from typing import ClassVar

from pyspark.sql import types
from pyspark.sql.datasource import DataSource

from rbmq._connector import UsageError
from spark_connector import _log_ranges as ranges
from spark_connector._log_ranges import Extent
from spark_connector._options import ReadOptions, to_read, to_write
from spark_connector._sink import BatchWriter, StreamWriter
from spark_connector._source import BatchReader, StreamReader

SCHEMA = (
    types.StructType()
    .add("topic", types.StringType())
    .add("value", types.BinaryType())
    .add("headers", types.StringType())
    .add("offset", types.LongType())
    .add("timestamp", types.TimestampType())
)
SHARDED_SCHEMA = types.StructType(list(SCHEMA)).add("shard", types.IntegerType())


class RBMQFormat(DataSource):
    cores: ClassVar[int]
    _at_load: tuple[ReadOptions, list[Extent]] | None = None

    @classmethod
    def name(cls) -> str:
        return "rbmq"

    def schema(self) -> types.StructType:
        """Spark calls this in `load`, and then copies this object to all that read."""
        options, extents = self._load()
        for place_in in (ranges.start_in, ranges.end_in):
            place_in(options, extents[0])  # Raises if the option does not suit the log's shards.
        return SCHEMA if len(extents) == 1 else SHARDED_SCHEMA

    def reader(self, schema: types.StructType) -> BatchReader:
        has_shard_column = _has_shard_column(schema)
        return BatchReader(self._load()[0], self.cores, has_shard_column)

    def streamReader(self, schema: types.StructType) -> StreamReader:
        has_shard_column = _has_shard_column(schema)
        options, extents = self._load()
        return StreamReader(options, self.cores, has_shard_column, extents)

    def writer(self, schema: types.StructType, overwrite: bool) -> BatchWriter:
        options = to_write(self.options)
        if overwrite:
            raise UsageError('messages cannot be overwritten; use mode("append")')
        if options.exactly_once:
            raise UsageError("exactlyOnce needs the batch ids of a stream; use writeStream")
        return BatchWriter(options, schema)

    def streamWriter(self, schema: types.StructType, overwrite: bool) -> StreamWriter:
        """`overwrite` is the output mode "complete", in which each batch is published whole."""
        return StreamWriter(to_write(self.options), schema)

    def _load(self) -> tuple[ReadOptions, list[Extent]]:
        if self._at_load is None:
            options = to_read(self.options)
            with ranges.connect(options) as client:
                extents = ranges.extents_of(options, client)
                # A task that starts after the given brokers have gone could learn of no other.
                self._at_load = options._replace(address=client.addresses), extents
        return self._at_load


def _has_shard_column(schema: types.StructType) -> bool:
    if schema.simpleString() not in (SCHEMA.simpleString(), SHARDED_SCHEMA.simpleString()):
        raise UsageError(
            f"rbmq always reads {SCHEMA.simpleString()}, and shard:int too from a sharded log; "
            "leave the schema out, and parse the column 'value', as with from_json"
        )
    return "shard" in schema.names
