"""On the driver: check a DataFrame's columns, and select those that make up a message."""

import difflib
from collections.abc import Sequence
from typing import NamedTuple

from pyspark.sql import Column, DataFrame, functions, types

from rbmq._connector import UsageError

CASE_SENSITIVE = "spark.sql.caseSensitive"

_TEXT = (types.StringType, types.CharType, types.VarcharType, types.BinaryType)
_HEADER = (*_TEXT, types.IntegralType, types.FloatType, types.DoubleType, types.BooleanType)
_HEADER_AS_TEXT = (types.DateType, types.TimestampType, types.TimestampNTZType, types.NullType)

# Spark's default formats stop at milliseconds.
_LOCAL_TIME = "yyyy-MM-dd'T'HH:mm:ss.SSSSSS"
_ZONED_TIME = _LOCAL_TIME + "XXXXX"
_JSON_OPTIONS = {"timestampFormat": _ZONED_TIME, "timestampNTZFormat": _LOCAL_TIME}


class Layout(NamedTuple):
    """Which columns of a row make up its message, by their positions."""

    sent: dict[str, int]
    """By the names that `publish_arrow` knows them by."""
    json: list[int] | None
    """The fields of the payload, unless a column is the payload."""


class Names:
    """Finds columns as Spark does, except that an exact spelling is never ambiguous."""

    def __init__(self, schema: types.StructType, case_sensitive: bool) -> None:
        self._names, self._case_sensitive = schema.names, case_sensitive

    @classmethod
    def of(cls, df: DataFrame) -> "Names":
        return cls(df.schema, is_true(df.sparkSession.conf.get(CASE_SENSITIVE)))

    def find(self, name: str) -> int | None:
        found = [at for at, known in enumerate(self._names) if known == name]
        if not found and not self._case_sensitive:
            found = [at for at, known in enumerate(self._names) if known.lower() == name.lower()]
        if len(found) > 1:
            raise UsageError(f"the DataFrame has more than one column {name!r}; rename or drop one")
        return found[0] if found else None

    def require(self, name: str, way_out: str = "") -> int:
        if (position := self.find(name)) is not None:
            return position
        by_lower_case = {known.lower(): known for known in self._names}
        nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
        hint = (
            f"did you mean {by_lower_case[nearest[0]]!r}?" if nearest else f"it has {self._names}"
        )
        raise UsageError(f"the DataFrame has no column {name!r} ({hint}){way_out}")


def is_true(setting: str | None) -> bool:
    return (setting or "").strip().lower() == "true"


def select_message_columns(
    df: DataFrame, *, with_topic: bool, header_columns: Sequence[str]
) -> tuple[DataFrame, list[str]]:
    """Return the columns that `publish_arrow` reads, and the names that it knows them by.

    The DataFrame's own columns are numbered, because Spark parses a column's name wherever it
    meets one, and trips over dots, backticks and names that differ only in case.
    """
    schema = df.schema
    layout = layout_of(schema, Names.of(df), with_topic=with_topic, header_columns=header_columns)
    selected = {} if layout.json is None else {"value": _json(schema, layout.json)}
    selected |= {name: header_of(schema, position) for name, position in layout.sent.items()}
    return numbered(numbered(df).select(*selected.values())), list(selected)


def layout_of(
    schema: types.StructType, names: Names, *, with_topic: bool, header_columns: Sequence[str]
) -> Layout:
    """Raises unless rows of this schema can be messages. It needs no Spark session."""
    sent: dict[str, int] = {}
    if (value := names.find("value")) is not None:
        _check_text(schema[value], ", or rename it to send each row as JSON")
        sent["value"] = value
    topic = None
    if with_topic:
        way_out = """; add one, or give RBMQWriter a topic, or format("rbmq") the option 'topic'"""
        sent["topic"] = topic = names.require("topic", way_out)
        _check_text(schema[topic])
    for name in header_columns:
        sent[name] = names.require(name)
        _check_header(schema[sent[name]])
    if value is None:
        return Layout(sent, [position for position in range(len(schema)) if position != topic])
    for name, check in (("key", _check_header), ("headers", _check_headers)):
        if (position := names.find(name)) is not None and position not in sent.values():
            check(schema[position])
            sent[name] = position
    return Layout(sent, None)


def check_json_columns(schema: types.StructType, layout: Layout) -> None:
    """Raise unless a task can make JSON of these rows without Spark's help."""
    for field in (schema[position] for position in layout.json or ()):
        if not _has_json_form(field.dataType):
            raise UsageError(
                f'column {field.name!r} is {field.dataType.simpleString()}, which format("rbmq") '
                "cannot write as JSON; cast it, or make a column 'value' with to_json"
            )


def _has_json_form(kind: types.DataType) -> bool:
    if isinstance(kind, types.StructType):
        return all(_has_json_form(field.dataType) for field in kind)
    if isinstance(kind, types.ArrayType):
        return _has_json_form(kind.elementType)
    if isinstance(kind, types.MapType):
        has_text_keys = isinstance(kind.keyType, types.StringType | types.IntegralType)
        return has_text_keys and _has_json_form(kind.valueType)
    return isinstance(kind, (*_HEADER, *_HEADER_AS_TEXT, types.DecimalType))


def numbered(df: DataFrame) -> DataFrame:
    return df.toDF(*(f"_{position}" for position in range(len(df.columns))))


def column_at(schema: types.StructType, position: int) -> tuple[Column, types.DataType]:
    """The column, in the numbered DataFrame, and its type."""
    return functions.col(f"_{position}"), schema[position].dataType


def can_be_header(kind: types.DataType) -> bool:
    return isinstance(kind, _HEADER + _HEADER_AS_TEXT)


def _check_text(field: types.StructField, way_out: str = "") -> None:
    if not isinstance(field.dataType, _TEXT):
        raise UsageError(
            f"column {field.name!r} is {field.dataType.simpleString()}, but must be string or "
            f"binary; cast it{way_out}"
        )


def _check_header(field: types.StructField) -> None:
    if not can_be_header(field.dataType):
        raise UsageError(
            f"column {field.name!r} is {field.dataType.simpleString()}, which cannot be a header; "
            "cast it to string, binary, boolean, an integer or a float, wrap it in to_json, or "
            "drop it"
        )


def _check_headers(field: types.StructField) -> None:
    if not _holds_headers(field.dataType):
        raise UsageError(
            f"column {field.name!r} is {field.dataType.simpleString()}, but must be JSON text, or "
            "a map or an array<struct<key,value>> of text, binary, numbers or booleans; "
            "wrap a struct in to_json, or drop the column"
        )


def _holds_headers(kind: types.DataType) -> bool:
    if isinstance(kind, types.MapType):
        name, value = kind.keyType, kind.valueType
    elif isinstance(kind, types.ArrayType) and isinstance(kind.elementType, types.StructType):
        pair = kind.elementType
        if [each.lower() for each in pair.names] != ["key", "value"]:
            return False
        name, value = pair[0].dataType, pair[1].dataType
    else:
        return isinstance(kind, (*_TEXT, types.NullType))
    return isinstance(name, _TEXT) and isinstance(value, _HEADER)


def _json(schema: types.StructType, positions: list[int]) -> Column:
    fields = [functions.col(f"_{at}").alias(schema[at].name) for at in positions]
    return functions.to_json(functions.struct(*fields), _JSON_OPTIONS)


def header_of(schema: types.StructType, position: int) -> Column:
    """The column, with dates and times as text."""
    column, kind = column_at(schema, position)
    if isinstance(kind, types.DateType | types.NullType):
        return column.cast("string")
    if isinstance(kind, types.TimestampType):
        return functions.date_format(column, _ZONED_TIME)
    if isinstance(kind, types.TimestampNTZType):
        # date_format goes through the session's zone, which moves a time that summer time skips.
        wrapped = functions.to_json(functions.struct(column.alias("time")), _JSON_OPTIONS)
        return functions.get_json_object(wrapped, "$.time")
    return column
