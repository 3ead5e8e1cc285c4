"""TLS for TCP: from the files that `[tls]` names to a context for one side."""

import contextlib
import functools
import hashlib
import importlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeAlias

import msgspec

from rocketnet._config import Config, TlsSettings
from rocketnet._errors import ConfigError, TransportUnavailable, UsageError

if TYPE_CHECKING:
    from rocketnet._openssl import Context

TlsContext: TypeAlias = "Context"
_MOST_BYTES = 16 << 20


class _CarriedFile(str):
    """A path that brings its file along when it is pickled."""

    content: bytes


def portable(config: Config) -> Config:
    """The same for a client, even on a machine that lacks `ca`. A key stays where it is."""
    if config.tls is None or config.tls.ca is None:
        return config
    client_context(config.tls)
    ca = _CarriedFile(config.tls.ca)
    ca.content = _read("ca", config.tls.ca)
    return msgspec.structs.replace(config, tls=TlsSettings(ca, config.tls.cert, config.tls.key))


def client_context(settings: TlsSettings) -> "Context":
    """The files are read for each connection, so that new ones count from the next reconnect."""
    authorities = None if settings.ca is None else _read("ca", settings.ca)
    # A config that clients share with their broker names a key that they may be unable to read.
    cert, key = settings.cert, settings.key
    if cert is None or key is None or not (os.access(cert, os.R_OK) and os.access(key, os.R_OK)):
        return _for_client(settings.ca, authorities, None)
    version = hashlib.sha256(_read("cert", cert) + _read("key", key)).digest()
    return _for_client(settings.ca, authorities, (cert, key, version))


def server_context(settings: TlsSettings) -> "Context":
    if settings.cert is None or settings.key is None:
        raise ConfigError("to listen with TLS, set both cert and key under [tls]")
    _read("cert", settings.cert)
    _read("key", settings.key)
    authorities = None if settings.client_ca is None else _read("client_ca", settings.client_ca)
    with _blaming(f"tls.client_ca: {settings.client_ca}: "):
        context = _context_type().of_server(authorities)
    with _blaming(""):
        context.present(settings.cert, settings.key)
    return context


def name_to_verify(host: str) -> bytes:
    """A certificate knows neither the zone of an IPv6 address nor the final dot of a name."""
    return host.partition("%")[0].removesuffix(".").encode("idna")


@functools.lru_cache(maxsize=8)
def _for_client(
    ca: str | None, authorities: bytes | None, own: tuple[str, str, bytes] | None
) -> "Context":
    with _blaming(f"tls.ca: {ca}: "):
        context = _context_type().of_client(authorities)
    if own:
        with _blaming(""):
            context.present(*own[:2])
    return context


@contextlib.contextmanager
def _blaming(setting: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise ConfigError(f"{setting}{error}") from None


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
