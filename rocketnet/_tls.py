"""TLS for TCP: from the files that `[tls]` names to a context for one side."""

import functools
import importlib
from typing import TYPE_CHECKING

import msgspec

from rocketnet._config import Config, TlsSettings
from rocketnet._errors import ConfigError, TransportUnavailable, UsageError

if TYPE_CHECKING:
    from rocketnet._openssl import Context

_MOST_BYTES = 16 << 20


class _CarriedFile(str):
    """A path that brings its file along when it is pickled."""

    content: bytes


def portable(config: Config) -> Config:
    """The same for a client, even on a machine that lacks the files that it names."""
    if config.tls is None or config.tls.ca is None:
        return config
    client_context(config.tls)
    ca = _CarriedFile(config.tls.ca)
    ca.content = _read("ca", config.tls.ca)
    return msgspec.structs.replace(config, tls=TlsSettings(ca=ca))


def client_context(settings: TlsSettings) -> "Context":
    """The file is read for each connection, so that a new one counts from the next reconnect."""
    try:
        return _trusting(None if settings.ca is None else _read("ca", settings.ca))
    except UsageError as error:
        raise ConfigError(f"tls.ca: {settings.ca}: {error}") from None


def server_context(settings: TlsSettings) -> "Context":
    if settings.cert is None or settings.key is None:
        raise ConfigError("to listen with TLS, set both cert and key under [tls]")
    _read("cert", settings.cert)
    _read("key", settings.key)
    try:
        return _context_type().of_server(settings.cert, settings.key)
    except UsageError as error:
        raise ConfigError(str(error)) from None


def name_to_verify(host: str) -> bytes:
    """A certificate knows neither the zone of an IPv6 address nor the final dot of a name."""
    return host.partition("%")[0].removesuffix(".").encode("idna")


@functools.lru_cache(maxsize=8)
def _trusting(authorities: bytes | None) -> "Context":
    return _context_type().of_client(authorities)


def import_openssl() -> None:
    """Raises `ImportError` if the native module was not built, or OpenSSL is missing."""
    importlib.import_module("rocketnet._openssl")


def _context_type() -> "type[Context]":
    try:
        from rocketnet._openssl import Context
    except ImportError as error:
        raise TransportUnavailable(
            f"this build has no TLS ({error}); install OpenSSL's headers (Debian: libssl-dev), "
            "and then install rocketbufs again"
        ) from None
    return Context


def _read(key: str, path: str) -> bytes:
    if isinstance(path, _CarriedFile):
        return path.content
    try:
        with open(path, "rb") as file:
            return file.read(_MOST_BYTES)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise ConfigError(f"tls.{key}: cannot read {path}: {error.strerror}") from None
