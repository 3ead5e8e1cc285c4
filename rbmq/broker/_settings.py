"""The [broker] table of a config."""

from typing import Annotated

from rbmq._wire.log_settings import LogSettings, patterns
from rbmq.broker._cluster import settings as _cluster  # noqa: F401  It adds its table too.
from rocketbufs import Config
from rocketnet._core import DEFAULT_ADDRESS, TRANSPORTS, Table, add_table, quote, values


def _name(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"expected a name, in quotes, not {quote(value)}")
    return value.strip()


def _names(value: object) -> tuple[str, ...]:
    return tuple(map(_name, value if isinstance(value, list | tuple) else [value]))


_RATE = values.or_none(values.within(values.rate, "1KiB/s", "1TiB/s"))


class TenantSettings(Table, frozen=True):
    """One of the tables under [broker.tenants]. Each limit holds for one broker."""

    publish_rate: Annotated[int | None, _RATE] = None
    deliver_rate: Annotated[int | None, _RATE] = None
    max_memory: Annotated[
        int | None, values.or_none(values.within(values.parse_size, "1MiB", "4096TiB"))
    ] = None
    max_disk: Annotated[
        int | None, values.or_none(values.within(values.parse_size, "64KiB", "4096TiB"))
    ] = None
    max_connections: Annotated[
        int | None, values.or_none(values.within(values.count, 0, 10_000_000))
    ] = None


class UserSettings(Table, frozen=True):
    """One of the tables under [broker.users]. The token itself is never part of a config."""

    token_file: Annotated[str | None, values.or_none(values.path)] = None
    publish: Annotated[tuple[str, ...], patterns] = ()
    subscribe: Annotated[tuple[str, ...], patterns] = ()
    admin: Annotated[bool, values.flag] = False
    tenant: Annotated[str | None, values.or_none(_name)] = None
    certificate: Annotated[str | None, values.or_none(_name)] = None
    groups: Annotated[tuple[str, ...], _names] = ()
    zero_copy: Annotated[bool, values.flag] = False


class BrokerSettings(Table, frozen=True):
    listen: Annotated[str, values.address] = DEFAULT_ADDRESS
    anonymous: Annotated[bool, values.flag] = False
    # None stands for the one that `transport` names.
    transports: Annotated[tuple[str, ...] | None, values.or_none(values.some_of(TRANSPORTS))] = None
    max_message_size: Annotated[int, values.within(values.parse_size, "1B", "1GiB")] = 64 << 20
    # None stands for half of what the process may have.
    max_memory: Annotated[
        int | None, values.or_none(values.within(values.parse_size, "16MiB", "4096TiB"))
    ] = None
    max_stall: Annotated[
        float | None, values.or_none(values.within(values.duration, "10ms", "365d"))
    ] = None
    resume_within: Annotated[float, values.within(values.duration, 0, "365d")] = 5.0
    max_connections: Annotated[int, values.within(values.count, 1, 10_000_000)] = 50_000
    metrics: Annotated[str | None, values.or_none(values.address_with_port)] = None
    nats: Annotated[str | None, values.or_none(values.address_with_port)] = None
    data_dir: Annotated[str | None, values.or_none(values.path)] = None
    max_staged: Annotated[int, values.within(values.parse_size, "4KiB", "4096TiB")] = 64 << 30
    stage_timeout: Annotated[float, values.within(values.duration, "10ms", "365d")] = 86400.0
    # A table in place of a reader stands for any number of those, each under a name.
    logs: Annotated[tuple[tuple[str, LogSettings], ...], LogSettings] = ()
    users: Annotated[tuple[tuple[str, UserSettings], ...], UserSettings] = ()
    tenants: Annotated[tuple[tuple[str, TenantSettings], ...], TenantSettings] = ()


add_table("broker", BrokerSettings)


def settings_of(config: Config) -> BrokerSettings:
    """`config.broker`, with its type."""
    settings: BrokerSettings = config.broker
    return settings
