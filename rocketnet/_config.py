"""The settings, from a TOML file or from keywords.

A key is one line in a table class: its type, the function that reads it, and its default.
"""

import functools
import os
from collections.abc import Iterator, Mapping
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import msgspec

from rocketnet import _values as read
from rocketnet._address import DEFAULT_ADDRESS, TRANSPORTS
from rocketnet._errors import ConfigError

_ENVIRONMENT_VARIABLE = "ROCKETBUFS_CONFIG"


class _Table(msgspec.Struct, frozen=True):
    """A TOML table. Each field is another table, or is annotated with its reader."""


class _Tcp(_Table, frozen=True):
    num_threads: Annotated[int, read.within(read.count, 1, 64)] = 1
    thread_pinning: Annotated[bool, read.flag] = False


class _Rdma(_Table, frozen=True):
    num_threads: Annotated[int, read.within(read.count, 1, 64)] = 1
    busy_poll: Annotated[bool, read.flag] = False


class _Shm(_Table, frozen=True):
    allow_other_users: Annotated[bool, read.flag] = False


class LogSettings(_Table, frozen=True):
    """One of the tables under [broker.logs]."""

    topics: Annotated[tuple[str, ...], read.patterns] = ()
    max_age: Annotated[float | None, read.or_none(read.within(read.duration, "10ms", "36500d"))] = (
        None
    )
    max_size: Annotated[
        int | None, read.or_none(read.within(read.parse_size, "4KiB", "4096TiB"))
    ] = None


class TlsSettings(_Table, frozen=True):
    """[tls]. A client needs only `ca`, and without that trusts the system's authorities."""

    ca: Annotated[str | None, read.or_none(read.path)] = None
    cert: Annotated[str | None, read.or_none(read.path)] = None
    key: Annotated[str | None, read.or_none(read.path)] = None


class UserSettings(_Table, frozen=True):
    """One of the tables under [broker.users]. The token itself is never part of a config."""

    token_file: Annotated[str | None, read.or_none(read.path)] = None
    publish: Annotated[tuple[str, ...], read.patterns] = ()
    subscribe: Annotated[tuple[str, ...], read.patterns] = ()
    admin: Annotated[bool, read.flag] = False


class _Broker(_Table, frozen=True):
    listen: Annotated[str, read.address] = DEFAULT_ADDRESS
    # None stands for the one that `transport` names.
    transports: Annotated[tuple[str, ...] | None, read.or_none(read.some_of(TRANSPORTS))] = None
    max_message_size: Annotated[int, read.within(read.parse_size, "1B", "1GiB")] = 64 << 20
    max_stall: Annotated[float | None, read.or_none(read.within(read.duration, "10ms", "365d"))] = (
        None
    )
    max_connections: Annotated[int, read.within(read.count, 1, 10_000_000)] = 50_000
    metrics: Annotated[str | None, read.or_none(read.address_with_port)] = None
    data_dir: Annotated[str | None, read.or_none(read.path)] = None
    max_staged: Annotated[int, read.within(read.parse_size, "4KiB", "4096TiB")] = 64 << 30
    stage_timeout: Annotated[float, read.within(read.duration, "10ms", "365d")] = 86400.0
    # A table in place of a reader stands for any number of those, each under a name.
    logs: Annotated[tuple[tuple[str, LogSettings], ...], LogSettings] = ()
    users: Annotated[tuple[tuple[str, UserSettings], ...], UserSettings] = ()


class _Validating(msgspec.StructMeta):
    """Sends keywords through the readers: a Struct cannot have an `__init__` of its own."""

    def __call__(cls, /, *args: object, **settings: object) -> Any:
        if args:
            raise TypeError("Config takes keywords only; Config.load(path) reads a file")
        return super().__call__(**_read_table(cls, settings, ""))


class Config(_Table, frozen=True, kw_only=True, metaclass=_Validating):
    """Frozen, hashable and picklable settings.

    The keywords are the file's keys, with a dict for a table:
    `Config(buffer_size="16MiB", tcp={"num_threads": 2})`. Attributes are in bytes and seconds.
    """

    transport: Annotated[str, read.one_of(TRANSPORTS)] = "tcp"
    buffer_size: Annotated[int, read.within(read.parse_size, "4KiB", "1GiB")] = 4 << 20
    flow_control: Annotated[bool, read.flag] = True
    peer_timeout: Annotated[float, read.within(read.duration, "10ms", "7d")] = 10.0
    tcp: _Tcp = _Tcp()
    rdma: _Rdma = _Rdma()
    shm: _Shm = _Shm()
    tls: TlsSettings | None = None
    broker: _Broker = _Broker()

    if TYPE_CHECKING:

        def __init__(self, **settings: object) -> None: ...

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Config":
        """Read a TOML file. Whatever is wrong with it is a `ConfigError` that names it."""
        name = os.fspath(path)
        outer = read.home.set(os.path.dirname(name))
        try:
            return cls(**_read_toml(name))
        except ConfigError as error:
            raise ConfigError(f"{name}: {error}") from None
        finally:
            read.home.reset(outer)

    def replace(self, **settings: object) -> "Config":
        """A copy with these keys changed. A table keeps the keys that its dict leaves out."""
        return msgspec.structs.replace(self, **_read_table(Config, settings, "", self))


ConfigLike: TypeAlias = Config | str | os.PathLike[str] | None


def resolve_config(config: ConfigLike) -> Config:
    """Turn a `config=` argument into a `Config`."""
    if isinstance(config, Config):
        return config
    if isinstance(config, str | os.PathLike):
        return Config.load(config)
    if config is not None:
        raise TypeError(f"config must be a Config, a path or None, not {type(config).__name__}")
    path = os.environ.get(_ENVIRONMENT_VARIABLE)
    try:
        return Config.load(path) if path else Config()
    except ConfigError as error:
        raise ConfigError(f"{error} ({_ENVIRONMENT_VARIABLE} names this file)") from None


def read_log_settings(**settings: object) -> LogSettings:
    return LogSettings(**_read_table(LogSettings, settings, ""))  # type: ignore[arg-type]


def _read_toml(path: str) -> dict[str, Any]:
    import tomllib  # A program on the defaults never needs it.

    try:
        with open(path, encoding="utf-8-sig") as file:
            return tomllib.loads(file.read())
    except OSError as error:
        raise ConfigError(f"cannot read the config file: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError("not UTF-8 text; save the file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(
            f'not valid TOML: {error}; lines look like buffer_size = "4MiB" or flow_control = true'
        ) from None


@functools.cache
def _fields(table: type) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(table)}


def _table_in(kind: Any) -> type | None:
    """The table that a field is, or is unless it is None."""
    if isinstance(kind, UnionType):
        kind = kind.__args__[0]
    return kind if isinstance(kind, type) else None


def _read_table(
    table: type, settings: Mapping[str, object], prefix: str, base: object = None
) -> dict[str, object]:
    """The keys that `settings` has. Its inner tables take their other keys from those of `base`."""
    values = {}
    for key, value in settings.items():
        if key not in _fields(table):
            raise ConfigError(f"unknown key {f'{prefix}{key}'!r}; {_correct(table, str(key))}")
        values[key] = _read_field(
            _fields(table)[key], value, prefix + key, getattr(base, key, None)
        )
    return values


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
    if not isinstance(value, Mapping):
        raise ConfigError(f"{path}: expected a table of {', '.join(_fields(table))}, not {value!r}")
    return msgspec.structs.replace(base or table(), **_read_table(table, value, f"{path}.", base))


def _read_named_tables(table: type, value: object, path: str) -> tuple[tuple[str, object], ...]:
    if not isinstance(value, Mapping) or any(
        key in _fields(table) and not isinstance(item, Mapping) for key, item in value.items()
    ):
        raise ConfigError(f"{path}: expected a table for each name, as in [{path}.NAME]")
    return tuple(
        (str(name), _read_field(table, each, f"{path}.{name}")) for name, each in value.items()
    )


def _correct(table: type, key: str) -> str:
    """Say what an unknown key should be: it is either in the wrong table or misspelt."""
    for home, name in _all_keys(Config, ""):
        if name == key:
            place = f"under [{home}]" if home else "at the top, above every [table]"
            return f"{key!r} belongs {place}"
    return read.suggest(key, _fields(table))


def _all_keys(table: type, home: str) -> Iterator[tuple[str, str]]:
    for name, kind in _fields(table).items():
        yield home, name
        if inner := _table_in(kind):
            yield from _all_keys(inner, f"{home}.{name}".lstrip("."))
        elif isinstance(table := kind.__metadata__[0], type):
            yield from _all_keys(table, f"{home}.{name}.NAME")
