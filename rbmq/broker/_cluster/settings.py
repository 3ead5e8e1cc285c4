"""The [cluster] table of a config."""

import re
from typing import Annotated

from rocketbufs import Config
from rocketnet._core import Table, add_table, parse_address, quote, values

_ETCD_PORT = 2379


def _endpoints(value: object) -> tuple[str, ...]:
    items = value.split(",") if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        raise ValueError(f'expected a list such as ["127.0.0.1:{_ETCD_PORT}"], not {quote(value)}')
    endpoints = tuple(dict.fromkeys(map(_endpoint, items)))
    if len({each.startswith("https://") for each in endpoints}) > 1:
        raise ValueError("only some of the addresses start with https://; write it on all or none")
    return endpoints


def _endpoint(value: object) -> str:
    """etcd's own tools write them as URLs, so those are taken too."""
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f'expected an address such as "127.0.0.1:2379", not {quote(value)}')
    scheme, _, rest = value.strip().removesuffix("/").rpartition("://")
    if (scheme := scheme.lower()) not in ("", "http", "https"):
        raise ValueError(f"unknown scheme in {quote(value)}; use http://, https:// or none")
    address = parse_address(rest)
    if not re.search(r":\d+$", rest):
        address = address._replace(port=_ETCD_PORT)
    return f"https://{address}" if scheme == "https" else str(address)


def _name(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", value):
        raise ValueError(f"expected 1 to 64 letters, digits, '_', '.' or '-', not {quote(value)}")
    return value


def _user(value: object) -> str:
    if not isinstance(value, str) or not value or not value.isprintable():
        raise ValueError(f"expected the name of a user of etcd, not {quote(value)}")
    return value


class ClusterSettings(Table, frozen=True):
    """A broker is part of a cluster if `etcd` has addresses."""

    etcd: Annotated[tuple[str, ...], _endpoints] = ()
    name: Annotated[str, _name] = "rbmq"
    advertise: Annotated[str | None, values.or_none(values.address)] = None
    token_file: Annotated[str | None, values.or_none(values.path)] = None
    # With its default timers, etcd grants no shorter one.
    lease: Annotated[float, values.within(values.duration, "2s", "1h")] = 3.0
    etcd_ca: Annotated[str | None, values.or_none(values.path)] = None
    etcd_cert: Annotated[str | None, values.or_none(values.path)] = None
    etcd_key: Annotated[str | None, values.or_none(values.path)] = None
    etcd_user: Annotated[str | None, values.or_none(_user)] = None
    etcd_password_file: Annotated[str | None, values.or_none(values.path)] = None


add_table("cluster", ClusterSettings)


def cluster_settings_of(config: Config) -> ClusterSettings:
    """`config.cluster`, with its type."""
    settings: ClusterSettings = config.cluster
    return settings
