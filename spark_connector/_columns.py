"""On the driver: check a DataFrame's columns, and select those that make up a message."""

import difflib
from collections.abc import Sequence

from pyspark.sql import Column, DataFrame, functions, types

from rbmq._connector import UsageError

_TEXT = (types.StringType, types.CharType, types.VarcharType, types.BinaryType)
_HEADER = (*_TEXT, types.IntegralType, types.FloatType, types.DoubleType, types.BooleanType)
_HEADER_AS_TEXT = (types.DateType, types.TimestampType, types.TimestampNTZType, types.NullType)

# Spark's default formats stop at milliseconds.
_LOCAL_TIME = "yyyy-MM-dd'T'HH:mm:ss.SSSSSS"
_ZONED_TIME = _LOCAL_TIME + "XXXXX"
_JSON_OPTIONS = {"timestampFormat": _ZONED_TIME, "timestampNTZFormat": _LOCAL_TIME}


def select_message_columns(
    df: DataFrame, *, with_topic: bool, header_columns: Sequence[str]
) -> tuple[DataFrame, list[str]]:
    """Return the columns that `publish_arrow` reads, and the names that it knows them by.

    The DataFrame's own columns are numbered, because Spark parses a column's name wherever it
    meets one, and trips over dots, backticks and names that differ only in case.
    """
    schema = df.schema
    check_columns(schema, with_topic=with_topic, header_columns=header_columns)
    selected = {"value": _column(schema, "value") if "value" in schema.names else _json(schema)}
    if with_topic:
        selected["topic"] = _column(schema, "topic")
    for name in header_columns:
        selected.setdefault(name, header_of(schema, name))
    return numbered(numbered(df).select(*selected.values())), list(selected)


def check_columns(
    schema: types.StructType, *, with_topic: bool, header_columns: Sequence[str]
) -> None:
    """Raise unless rows of this schema can be messages. It needs no Spark session."""
    if "value" in schema.names:
        _check_text(schema, "value")
    if with_topic:
        if "topic" not in schema.names:
            raise UsageError(
                f"{_no_such_column(schema, 'topic')}; add one, or give RBMQWriter a topic, "
                """or format("rbmq") the option 'topic'"""
            )
        _check_text(schema, "topic")
    for name in header_columns:
        if not can_be_header(kind := _type_of(schema, name)):
            raise UsageError(
                f"column {name!r} is {kind.simpleString()}, which cannot be a header; cast it to "
                "string, binary, boolean, an integer or a float, or wrap it in to_json"
            )


def check_json_columns(schema: types.StructType) -> None:
    """Raise unless a task can make JSON of these rows without Spark's help."""
    for field in schema:
        if field.name != "topic" and not _has_json_form(field.dataType):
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


def _no_such_column(schema: types.StructType, name: str) -> str:
    by_lower_case = {known.lower(): known for known in schema.names}
    if nearest := difflib.get_close_matches(name.lower(), by_lower_case, n=1):
        return f"the DataFrame has no column {name!r} (did you mean {by_lower_case[nearest[0]]!r}?)"
    return f"the DataFrame has no column {name!r} (it has {schema.names})"


def _type_of(schema: types.StructType, name: str) -> types.DataType:
    if name not in schema.names:
        raise UsageError(_no_such_column(schema, name))
    if schema.names.count(name) > 1:
        raise UsageError(f"the DataFrame has more than one column {name!r}; rename or drop one")
    return schema[name].dataType


def _column(schema: types.StructType, name: str) -> Column:
    return functions.col(f"_{schema.names.index(name)}")


def find_column(schema: types.StructType, name: str) -> tuple[Column, types.DataType]:
    kind = _type_of(schema, name)
    return _column(schema, name), kind


def can_be_header(kind: types.DataType) -> bool:
    return isinstance(kind, _HEADER + _HEADER_AS_TEXT)


def _check_text(schema: types.StructType, name: str) -> None:
    if not isinstance(kind := _type_of(schema, name), _TEXT):
        way_out = ", or rename it to send each row as JSON" if name == "value" else ""
        raise UsageError(
            f"column {name!r} is {kind.simpleString()}, but must be string or binary; "
            f"cast it{way_out}"
        )


def _json(schema: types.StructType) -> Column:
    fields = [
        functions.col(f"_{position}").alias(name)
        for position, name in enumerate(schema.names)
        if name != "topic"
    ]
    return functions.to_json(functions.struct(*fields), _JSON_OPTIONS)


def header_of(schema: types.StructType, name: str) -> Column:
    column, kind = _column(schema, name), schema[name].dataType
    if isinstance(kind, types.DateType | types.NullType):
        return column.cast("string")
    if isinstance(kind, types.TimestampType):
        return functions.date_format(column, _ZONED_TIME)
    if isinstance(kind, types.TimestampNTZType):
        # date_format goes through the session's zone, which moves a time that summer time skips.
        wrapped = functions.to_json(functions.struct(column.alias("time")), _JSON_OPTIONS)
        return functions.get_json_object(wrapped, "$.time")
    return column
