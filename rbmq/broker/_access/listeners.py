"""One address on several transports."""

import contextlib
import errno
import ipaddress
import logging

from rbmq.broker._settings import settings_of
from rocketbufs import Config, ConfigError, Connection, Listener
from rocketnet._core import Mailbox, TlsContext, parse_address

_log = logging.getLogger("rbmq.broker")
_TRIES = 20


class BrokerListener(Listener):
    """A listener that an event loop drives."""

    # A client needs a few. Each costs memory before the broker knows whose it is.
    _most_subscriptions = 16

    @property
    def refusals(self) -> int:
        """How many connections have failed the handshake."""
        return self._refusals

    @property
    def outage(self) -> str | None:
        """Why it takes no connections at present."""
        return self._outage

    def bind(self, mailbox: Mailbox, token: int) -> None:
        """Posts `token` whenever a connection waits, and at once if one does now."""
        self._acceptor.bind(mailbox, token)

    @property
    def uses_tls(self) -> bool:
        return self._transport == "tcp" and self._config.tls is not None

    def renew(self, context: TlsContext) -> None:
        context.renew(self._acceptor)

    def poll(self) -> Connection | None:
        return self._poll(self._accept)


def check_exposure(listeners: list[BrokerListener], config: Config) -> None:
    """It goes by the addresses that were bound, since a name may lead anywhere."""
    settings = settings_of(config)
    for listener in listeners:
        address = parse_address(listener.address)
        if address.scheme == "shm" or ipaddress.ip_address(address.host).is_loopback:
            continue
        if not settings.users and not settings.anonymous:
            raise ConfigError(
                f"other machines could reach {listener.address}, and there are no users, so anyone "
                "could read, publish and delete everything; add users under [broker.users], or to "
                "allow that set anonymous = true under [broker] (rbmq broker --anonymous)"
            )
        if settings.users and not config.tls:
            _log.warning(
                "other machines can reach %s, and it is not encrypted: tokens and messages can be "
                "read on the way; add [tls]",
                listener.address,
            )


def listen_on_all(address: str, config: Config) -> tuple[str, list[BrokerListener]]:
    """Listen on each of the broker's transports, at one port. Also returns where that is."""
    wanted = parse_address(address)
    if wanted.scheme:
        listener = BrokerListener(address, config=config)
        return listener.address, [listener]
    # Each transport has ports of its own, so the one picked by the first may be taken in another.
    for _ in range(0 if wanted.port else _TRIES):
        try:
            return _listen(str(wanted), config)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    return _listen(str(wanted), config)


def _listen(address: str, config: Config) -> tuple[str, list[BrokerListener]]:
    listeners: list[BrokerListener] = []
    with contextlib.ExitStack() as undo:
        for transport in settings_of(config).transports or [config.transport]:
            listeners.append(
                undo.enter_context(BrokerListener(f"{transport}://{address}", config=config))
            )
            address = str(parse_address(listeners[-1].address))
        undo.pop_all()
    return address, listeners
