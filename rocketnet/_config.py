"""The settings, from a TOML file or from keywords.

This layer defines the keys that connections need. A layer above adds tables of its own.
"""

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

import msgspec

from rocketnet import _values as read
from rocketnet._address import TRANSPORTS
from rocketnet._errors import ConfigError
from rocketnet._tables import Table, UnknownKey, all_keys, fields_of, read_table

_ENVIRONMENT_VARIABLE = "ROCKETBUFS_CONFIG"

_added_tables: dict[str, type[Table]] = {}
_finders: list[Callable[[], object]] = []


def add_table(name: str, table: type[Table]) -> None:
    """From now on every config has `[name]`, as an attribute too."""
    _added_tables[name] = table


def find_tables_with(finder: Callable[[], object]) -> None:
    """`finder` is called before a name is refused as unknown, and may add a table of that name."""
    _finders.append(finder)


class _Tcp(Table, frozen=True):
    num_threads: Annotated[int, read.within(read.count, 1, 64)] = 1
    thread_pinning: Annotated[bool, read.flag] = False


class _Rdma(Table, frozen=True):
    num_threads: Annotated[int, read.within(read.count, 1, 64)] = 1
    busy_poll: Annotated[bool, read.flag] = False


class _Shm(Table, frozen=True):
    allow_other_users: Annotated[bool, read.flag] = False


class TlsSettings(Table, frozen=True):
    """[tls]. A client needs only `ca`, and without that trusts the system's authorities. It shows
    its `cert` to a broker that has a `client_ca`."""

    ca: Annotated[str | None, read.or_none(read.path)] = None
    cert: Annotated[str | None, read.or_none(read.path)] = None
    key: Annotated[str | None, read.or_none(read.path)] = None
    client_ca: Annotated[str | None, read.or_none(read.path)] = None


class _Validating(msgspec.StructMeta):
    """Sends keywords through the readers: a Struct cannot have an `__init__` of its own."""

    def __call__(cls, /, *args: object, **settings: object) -> Any:
        if args:
            raise TypeError("Config takes keywords only; Config.load(path) reads a file")
        return super().__call__(**_read_config(settings))


class Config(Table, frozen=True, kw_only=True, metaclass=_Validating):
    """Frozen, hashable and picklable settings.

    The keywords are the file's keys, with a dict for a table:
    `Config(buffer_size="16MiB", tcp={"num_threads": 2})`. Attributes are in bytes and seconds.
    """

    transport: Annotated[str, read.one_of(TRANSPORTS)] = "tcp"
    buffer_size: Annotated[int, read.within(read.parse_size, "4KiB", "1GiB")] = 4 << 20
    flow_control: Annotated[bool | Literal["adaptive"], read.flag_or("adaptive")] = True
    peer_timeout: Annotated[float, read.within(read.duration, "10ms", "7d")] = 10.0
    tcp: _Tcp = _Tcp()
    rdma: _Rdma = _Rdma()
    shm: _Shm = _Shm()
    tls: TlsSettings | None = None
    # Only those that differ from their defaults, so that equal settings make equal configs.
    _added: tuple[tuple[str, Table], ...] = ()
    _has_buffer_size: bool = False

    if TYPE_CHECKING:

        def __init__(self, **settings: object) -> None: ...

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Config":
        """Read a TOML file. Whatever is wrong with it is a `ConfigError` that names it."""
        from rocketnet._toml import read_toml  # A program on the defaults never needs it.

        name = os.fspath(path)
        outer = read.home.set(os.path.dirname(name))
        try:
            return cls(**read_toml(name))
        except ConfigError as error:
            raise ConfigError(f"{name}: {error}") from None
        finally:
            read.home.reset(outer)

    def replace(self, **settings: object) -> "Config":
        """A copy with these keys changed. A table keeps the keys that its dict leaves out."""
        return msgspec.structs.replace(self, **_read_config(settings, self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in _known_keys(name):
            raise AttributeError(f"'Config' object has no attribute {name!r}")
        return dict(self._added).get(name) or _added_tables[name]()

    def __reduce__(self) -> tuple[Callable[..., "Config"], tuple[object, ...]]:
        import pickle

        settings = {key: getattr(self, key) for key in fields_of(Config)} | dict(self._added)
        if not self._has_buffer_size:
            del settings["buffer_size"]
        return _unpickle, (_finders, list(settings), pickle.dumps(settings))

    def __repr__(self) -> str:
        settings = (f"{key}={getattr(self, key)!r}" for key in _known_keys())
        return f"Config({', '.join(settings)})"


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


def has_buffer_size(config: Config) -> bool:
    """Whether it was set, even if to the default's value."""
    return config._has_buffer_size


def _known_keys(*wanted: str) -> dict[str, Any]:
    if any(key not in fields_of(Config) and key not in _added_tables for key in wanted):
        for finder in _finders:
            finder()
    return fields_of(Config) | _added_tables


def _unpickle(finders: object, keys: list[str], settings: bytes) -> Config:
    """Unpickling `finders` has imported their modules. They now add the tables, which must happen
    before pickle imports those by itself: two threads could take the import locks in two orders."""
    import pickle

    _known_keys(*keys)
    return Config(**pickle.loads(settings))


def _read_config(settings: Mapping[str, object], base: Config | None = None) -> dict[str, Any]:
    """The fields of a `Config` that `settings` changes."""
    try:
        values = read_table(_known_keys(*settings), settings, "", base)
    except UnknownKey as error:
        raise ConfigError(f"{error}; {_correct(error)}") from None
    if "buffer_size" in values:
        values["_has_buffer_size"] = True
    added = dict(base._added if base else ())
    added |= {name: values.pop(name) for name in settings if name in _added_tables}
    changed = ((name, table) for name, table in sorted(added.items()) if table != type(table)())
    return values | {"_added": tuple(changed)}


def _correct(error: UnknownKey) -> str:
    """Say what an unknown key should be: it is either in the wrong table or misspelt."""
    for home, name in all_keys(_known_keys(error.key)):
        if name == error.key:
            place = f"under [{home}]" if home else "at the top, above every [table]"
            return f"{name!r} belongs {place}"
    return read.suggest(error.key, error.valid)
