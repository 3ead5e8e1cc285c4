"""Reads TOML tables, or the same as keywords, into frozen structs.

A key is one line in a table class: its type, the function that reads it, and its default.
"""

import functools
from collections.abc import Iterator, Mapping
from types import UnionType
from typing import Any, Self

import msgspec

from rocketnet._errors import ConfigError
from rocketnet._text import quote, shorten


class Table(msgspec.Struct, frozen=True):
    """A TOML table. Each field is another table, or is annotated with its reader."""

    @classmethod
    def read(cls, **settings: object) -> Self:
        return cls(**read_table(fields_of(cls), settings, ""))


class UnknownKey(ConfigError):
    """The table with the keys `valid` has no `key`."""

    def __init__(self, prefix: str, key: object, valid: Mapping[str, Any]) -> None:
        super().__init__(f"unknown key {quote(f'{prefix}{key}')}")
        self.key, self.valid = str(key), valid


@functools.cache
def fields_of(table: type) -> dict[str, Any]:
    fields = msgspec.structs.fields(table)
    return {field.name: field.type for field in fields if not field.name.startswith("_")}


def read_table(
    fields: Mapping[str, Any], settings: Mapping[str, object], prefix: str, base: object = None
) -> dict[str, Any]:
    """The keys that `settings` has. Its inner tables take their other keys from those of `base`."""
    values = {}
    for key, value in settings.items():
        if key not in fields:
            raise UnknownKey(prefix, key, fields)
        values[key] = _read_field(fields[key], value, prefix + key, getattr(base, key, None))
    return values


def all_keys(fields: Mapping[str, Any], home: str = "") -> Iterator[tuple[str, str]]:
    """The heading and the name of each key, those of inner tables included."""
    for name, kind in fields.items():
        yield home, name
        path = f"{home}.{name}".lstrip(".")
        if inner := _table_in(kind):
            yield from all_keys(fields_of(inner), path)
        elif isinstance(table := kind.__metadata__[0], type):
            yield from all_keys(fields_of(table), f"{path}.NAME")


def _table_in(kind: Any) -> type | None:
    """The table that a field is, or is unless it is None."""
    if isinstance(kind, UnionType):
        kind = kind.__args__[0]
    return kind if isinstance(kind, type) else None


def _read_field(kind: Any, value: object, path: str, base: Any = None) -> object:
    if (table := _table_in(kind)) is None:
        if isinstance(reader := kind.__metadata__[0], type):
            return _read_named_tables(reader, value, path)
        try:
            return reader(value)
        except ValueError as error:
            raise ConfigError(f"{path}: {error}") from None
    if isinstance(value, kind):
        return value
    fields = fields_of(table)
    if not isinstance(value, Mapping):
        raise ConfigError(f"{path}: expected a table of {', '.join(fields)}, not {quote(value)}")
    return msgspec.structs.replace(base or table(), **read_table(fields, value, f"{path}.", base))


def _read_named_tables(table: type, value: object, path: str) -> tuple[tuple[str, object], ...]:
    if not isinstance(value, Mapping) or any(
        key in fields_of(table) and not isinstance(item, Mapping) for key, item in value.items()
    ):
        raise ConfigError(f"{path}: expected a table for each name, as in [{path}.NAME]")
    return tuple(
        (str(name), _read_field(table, each, f"{path}.{shorten(str(name))}"))
        for name, each in value.items()
    )
