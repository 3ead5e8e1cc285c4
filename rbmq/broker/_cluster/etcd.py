"""Calls to etcd, at one of its addresses at a time.

aetcd's own client knows one address and no TLS, so this takes only its messages. The channel is
gRPC's blocking one: the asyncio one shares a poller among all the event loops of a process.
"""

import importlib
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

from rbmq.broker._cluster.blocking import in_thread
from rbmq.broker._cluster.settings import ClusterSettings
from rocketbufs import ConfigError, ConnectionLost, Error, NotAuthorized
from rocketnet._core import greenlets

_SERVICES = {
    "Authenticate": "Auth",
    "LeaseGrant": "Lease",
    "LeaseKeepAlive": "Lease",
    "LeaseTimeToLive": "Lease",
    "Range": "KV",
    "Txn": "KV",
    "Watch": "Watch",
}
_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # Otherwise a new channel inherits the last one's connection, or its wait before a retry.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
)
_STALE_LOGIN = ("invalid auth token", "revision of auth store is old")
_REFUSED_LOGIN = ("authentication failed", "permission denied", "user name is empty")


class Etcd:
    """Any thread may call it. A failure sends the next call to the next address."""

    def __init__(self, settings: ClusterSettings) -> None:
        if greenlets.in_use():
            raise ConfigError(
                "a cluster's broker cannot run under gevent; run `rbmq broker` as its own process"
            )
        try:
            self._grpc: Any = importlib.import_module("grpc")
            self.messages: Any = importlib.import_module("aetcd.rpc")
        except ImportError as error:
            raise ConfigError(
                f"a cluster needs a client for etcd ({error}); pip install 'rocketbufs[cluster]'"
            ) from None
        self._settings = settings
        self._credentials()
        self._password = _password_in(settings)
        self._lock = threading.Lock()
        self._turn = 0
        self._channel: _Channel | None = None
        self._is_closed = False

    async def ask(self, method: str, timeout: float, **fields: object) -> Any:
        return await in_thread(partial(self.call, method, timeout, **fields), "rbmq-etcd")

    def call(self, method: str, timeout: float, **fields: object) -> Any:
        """One request and one answer, even where etcd would take a stream of them."""
        channel = self._current()
        try:
            try:
                return self._call(channel, method, timeout, fields)
            except self._grpc.RpcError as error:
                if not any(words in (error.details() or "") for words in _STALE_LOGIN):
                    raise
            channel.login = None
            return self._call(channel, method, timeout, fields)
        except (self._grpc.RpcError, ValueError) as error:  # The latter: the channel is closed.
            raise self._give_up(channel, error) from None

    def watch(self, timeout: float, **fields: object) -> Iterator[Any]:
        """etcd's answers, until it fails or `move_on` is called. `timeout` is for logging in."""
        channel = self._current()
        try:
            start = self._method(channel.grpc.unary_stream, "Watch")
            request = self.messages.WatchRequest(create_request=fields)
            yield from start(request, metadata=self._metadata(channel, timeout))
        except (self._grpc.RpcError, ValueError) as error:
            raise self._give_up(channel, error) from None

    def move_on(self) -> None:
        """Ends the calls that are under way."""
        if channel := self._channel:
            self._drop(channel)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self.move_on()

    def _current(self) -> "_Channel":
        with self._lock:
            if self._is_closed:
                raise ConnectionLost("the broker has closed its connection to etcd")
            if self._channel is None:
                endpoint = self._settings.etcd[self._turn % len(self._settings.etcd)]
                target = f"dns:///{endpoint.removeprefix('https://')}"
                if credentials := self._credentials():
                    opened = self._grpc.secure_channel(target, credentials, _OPTIONS)
                else:
                    opened = self._grpc.insecure_channel(target, _OPTIONS)
                self._channel = _Channel(endpoint, opened)
            return self._channel

    def _drop(self, channel: "_Channel") -> None:
        with self._lock:
            if self._channel is not channel:
                return
            self._channel = None
            self._turn += 1
        channel.grpc.close()

    def _credentials(self) -> Any:
        """The files are read for each connection, so that new ones count without a restart."""
        settings = self._settings
        if (settings.etcd_cert is None) != (settings.etcd_key is None):
            raise ConfigError("under [cluster], set both etcd_cert and etcd_key, or neither")
        files = [_pem(settings, key) for key in ("etcd_ca", "etcd_key", "etcd_cert")]
        if any(files) or settings.etcd[0].startswith("https://"):
            return self._grpc.ssl_channel_credentials(*files)
        return None

    def _method(self, shape: Any, method: str) -> Any:
        return shape(
            f"/etcdserverpb.{_SERVICES[method]}/{method}",
            request_serializer=getattr(self.messages, f"{method}Request").SerializeToString,
            response_deserializer=getattr(self.messages, f"{method}Response").FromString,
        )

    def _call(self, channel: "_Channel", method: str, timeout: float, fields: Any) -> Any:
        request = getattr(self.messages, f"{method}Request")(**fields)
        metadata = () if method == "Authenticate" else self._metadata(channel, timeout)
        send = self._method(channel.grpc.unary_unary, method)
        return send(request, timeout=timeout, metadata=metadata)

    def _metadata(self, channel: "_Channel", timeout: float) -> tuple[tuple[str, str], ...]:
        # With this, a member that is cut off from the others refuses calls and ends watches.
        metadata = (("hasleader", "true"),)
        if self._password is None:
            return metadata
        if (login := channel.login) is None:
            account = {"name": self._settings.etcd_user, "password": self._password}
            login = channel.login = self._call(channel, "Authenticate", timeout, account).token
        return (*metadata, ("token", login))

    def _give_up(self, channel: "_Channel", error: Any) -> Error:
        self._drop(channel)
        where = f"etcd at {channel.endpoint}"
        words = str(error) if isinstance(error, ValueError) else error.details() or "no reason"
        if "authentication is not enabled" in words:
            return ConfigError(f"{where} has no users; remove etcd_user from [cluster]")
        if any(each in words for each in _REFUSED_LOGIN):
            return NotAuthorized(
                f"{where} refuses this broker ({words}); check etcd_user and etcd_password_file "
                f"under [cluster], and that the user may read and write {prefix_of(self._settings)}"
            )
        if "database space exceeded" in words:
            words += "; compact and defragment it, and run it with --auto-compaction-retention=1h"
        return ConnectionLost(f"{where}: {words.rpartition('last error: ')[2]}")


class _Channel:
    def __init__(self, endpoint: str, grpc: Any) -> None:
        self.endpoint = endpoint
        self.grpc = grpc
        self.login: str | None = None


def prefix_of(settings: ClusterSettings) -> str:
    """What all the keys of the cluster start with."""
    return f"{settings.name}/"


def _read(key: str, path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(16 << 20)
    except OSError as error:
        raise ConfigError(f"cluster.{key}: cannot read {path}: {error.strerror}") from None


def _pem(settings: ClusterSettings, key: str) -> bytes | None:
    if (path := getattr(settings, key)) is None:
        return None
    if b"-----BEGIN " not in (content := _read(key, path)):
        raise ConfigError(f"cluster.{key}: {path} is not a PEM file")
    return content


def _password_in(settings: ClusterSettings) -> str | None:
    if (settings.etcd_user is None) != (settings.etcd_password_file is None):
        raise ConfigError("under [cluster], set both etcd_user and etcd_password_file, or neither")
    if (path := settings.etcd_password_file) is None:
        return None
    try:
        return _read("etcd_password_file", path).decode().rstrip("\r\n")
    except UnicodeDecodeError:
        raise ConfigError(f"cluster.etcd_password_file: {path} is not UTF-8 text") from None
