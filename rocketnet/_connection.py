"""`Connection`: one duplex link to a peer."""

import socket
from typing import Self

from rocketnet._address import parse_address
from rocketnet._config import Config, ConfigLike, resolve_config
from rocketnet._core.deadline import Deadline
from rocketnet._core.endpoint import Endpoint
from rocketnet._core.lifetime import ABORTED, Resource, Stage
from rocketnet._core.link import Link
from rocketnet._errors import SystemRefusal
from rocketnet._locked_memory import fit_to_transport
from rocketnet._transports import connect

_LINGER = 0.25


class Connection(Resource):
    """A connection to a `Listener`. Each end may hold one `ROut` and one `RIn` on it."""

    _stage = Stage.CONNECTION

    def __init__(self, address: str, *, config: ConfigLike = None, timeout: float | None = 10):
        target = parse_address(address)
        settings = fit_to_transport(resolve_config(config), target.scheme)
        transport = target.scheme or settings.transport
        self._adopt(connect(transport, target, settings, Deadline(timeout)), transport, settings)

    @classmethod
    def _accepted(cls, link: Link, transport: str, config: Config) -> Self:
        connection = cls.__new__(cls)
        connection._adopt(link, transport, config)
        return connection

    @classmethod
    def _pair(cls, config: Config) -> tuple[Self, Self]:
        """Both ends of a connection within this process."""
        try:
            ends = socket.socketpair()
        except OSError as error:
            raise SystemRefusal(f"cannot connect: {error.strerror}; check `ulimit -n`") from None
        one, other = (Link.over(Endpoint.of_socket(end, "shm"), config) for end in ends)
        one.await_greeting(None)
        other.await_greeting(None)
        return cls._accepted(one, "shm", config), cls._accepted(other, "shm", config)

    def _adopt(self, link: Link, transport: str, config: Config) -> None:
        self._link = link
        self._transport = transport
        self._config = config
        self._is_sending = False
        """Whether an `ROut` is open on it."""
        self._mark_open()

    @property
    def transport(self) -> str:
        """The name of the transport that carries it."""
        return self._transport

    @property
    def peer(self) -> str:
        """The other end's address."""
        return self._link.peer

    def close(self) -> None:
        """Close it at once. An `ROut` on it should be closed first, so that its data leaves."""
        self._close(None)

    def _close(self, timeout: float | None) -> None:
        # It has a timeout only if an exception is why it is closed.
        self._link.close(ABORTED if timeout is not None and self._is_sending else None)
        self._settle()

    def _settle(self) -> None:
        """If the link is over, see its goodbye out."""
        if self._is_open() and self._link.is_over:
            self._mark_closed()
            self._link.linger(_LINGER)

    def __del__(self) -> None:
        """The link closes itself, and has nothing to wait for."""

    def __repr__(self) -> str:
        return f"<Connection to {self.peer} over {self.transport}>"
