"""What a broker takes from its config again while it runs, and whom that puts out."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from rbmq._wire.log_settings import LogSettings
from rbmq.broker._access.listeners import BrokerListener, check_exposure
from rbmq.broker._access.users import NOBODY, Users
from rbmq.broker._client import Guest
from rbmq.broker._logs.logs import check_configured
from rbmq.broker._settings import BrokerSettings, settings_of
from rbmq.broker._tenants import check_tenants
from rocketbufs import Config, ConfigError, NotAuthorized
from rocketnet._core import TlsContext, server_context

_log = logging.getLogger("rbmq.broker")
_RELOADED = {
    *(f"broker.{key}" for key in ("users", "tenants", "logs", "max_memory", "anonymous")),
    *(f"tls.{key}" for key in ("cert", "key", "client_ca")),
}


class Revision(NamedTuple):
    settings: BrokerSettings
    users: Users
    logs: dict[str, LogSettings]
    tls: "TlsContext | None"


def read_users(config: Config, tls: "TlsContext | None" = None) -> Users:
    check_tenants(settings := settings_of(config))
    if tls is None and config.tls and config.tls.client_ca:
        tls = server_context(config.tls)
    return Users(settings.users, tls if config.tls and config.tls.client_ca else None)


def read_again(first: Config, config: Config, listeners: list[BrokerListener]) -> Revision:
    """Reads and checks all the files, and changes nothing. The broker has started with `first`."""
    if bool(first.tls) != bool(config.tls):
        raise ConfigError("a reload cannot add [tls] or take it away; restart the broker for that")
    uses_tls = any(listener.uses_tls for listener in listeners)
    tls = server_context(config.tls) if config.tls and uses_tls else None
    users, settings = read_users(config, tls), settings_of(config)
    if settings_of(first).users and not users:
        raise ConfigError(
            "broker.users: there are none, which would let every client do everything; "
            "restart the broker if that is meant"
        )
    check_exposure(listeners, config)
    logs = check_configured(settings.logs)
    if changed := {key for key, _ in set(_keys(first)) ^ set(_keys(config))} - _RELOADED:
        _log.warning("a change of %s takes effect only at a restart", ", ".join(sorted(changed)))
    return Revision(settings, users, logs, tls)


def review(guest: Guest, users: Users) -> str | None:
    """Gives it the new version of its user, or returns why it has lost its right to stay."""
    if guest.user is NOBODY:
        return None
    try:
        if not (user := users.identify(guest.credentials)).is_same(guest.user):
            raise NotAuthorized("it is now another user, or of another tenant")
        if user.settings != guest.user.settings:
            guest.check_rights(user)
            guest.take_on(user)
    except NotAuthorized as error:
        return f"the broker has reloaded its config, and {error}"
    return None


def _keys(config: Config) -> Iterator[tuple[str, object]]:
    tables = msgspec.structs.asdict(config) | {"broker": config.broker, "cluster": config.cluster}
    for name, value in tables.items():
        if isinstance(value, msgspec.Struct):
            yield from ((f"{name}.{k}", v) for k, v in msgspec.structs.asdict(value).items())
        elif not name.startswith("_"):
            yield name, value
