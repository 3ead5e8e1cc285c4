"""`format("rbmq")`: hands Spark the reader or the writer that it asks for."""

from typing import ClassVar

from pyspark.sql import types
from pyspark.sql.datasource import DataSource

from rbmq._connector import UsageError
from spark_connector._log_ranges import Extent, extent_of
from spark_connector._options import to_read, to_write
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


class RBMQFormat(DataSource):
    cores: ClassVar[int]
    _at_load: Extent | None = None

    @classmethod
    def name(cls) -> str:
        return "rbmq"

    def schema(self) -> types.StructType:
        """Spark calls this in `load`, and then copies this object to all that read."""
        self._at_load = extent_of(to_read(self.options))
        return SCHEMA

    def reader(self, schema: types.StructType) -> BatchReader:
        _check_schema(schema)
        return BatchReader(to_read(self.options), self.cores)

    def streamReader(self, schema: types.StructType) -> StreamReader:
        _check_schema(schema)
        options = to_read(self.options)
        return StreamReader(options, self.cores, self._at_load or extent_of(options))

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


def _check_schema(schema: types.StructType) -> None:
    if schema.simpleString() != SCHEMA.simpleString():
        raise UsageError(
            f"rbmq always reads {SCHEMA.simpleString()}; "
            "leave the schema out, and parse the column 'value', as with from_json"
        )
