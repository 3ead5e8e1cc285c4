"""The port for NATS clients: they come and go, and their calls are carried out."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from rbmq.broker._access.listeners import BrokerListener
from rbmq.broker._nats.client import NatsClient
from rbmq.broker._nats.host import Host
from rbmq.broker._nats.jetstream import JetStream
from rbmq.broker._nats.link import Call, NatsAcceptor, NatsLink
from rbmq.broker._settings import settings_of
from rbmq.broker._waiting import Tasks, end_all
from rocketbufs import Config, Error
from rocketnet._core import Endpoint, parse_address

_log = logging.getLogger("rbmq.broker")
# Clients choose by it which requests they may make.
_VERSION = "2.10.0"
_TURN = 0.005
_POLL = 0.002
# For so long, a stopping broker waits for clients to hang up once it has nothing more for them.
_LEAVING_TIME = 1.0


class _Listener(BrokerListener):
    _acceptor: NatsAcceptor

    def __init__(self, address: str, config: Config, info: Callable[[str], object]) -> None:
        """`info` gives the INFO of a broker at that address."""
        self._info = info
        super().__init__(f"tcp://{address}", config=config)

    def poll_link(self) -> NatsLink | None:
        return self._poll(lambda timeout: self._take(self._acceptor.accept_client, timeout))

    def renew_info(self) -> None:
        self._acceptor.set_info(msgspec.json.encode(self._info(self.address)))

    def _make_acceptor(self, listening: Endpoint) -> NatsAcceptor:
        info = msgspec.json.encode(self._info(self.address))
        limit = settings_of(self._config).max_message_size
        return NatsAcceptor(listening, self._config, info, limit)


class Gateway:
    """`id` is the broker's. From `start` on it runs on the loop."""

    def __init__(self, address: str, id: str, host: Host) -> None:
        self.admitted: set[NatsClient] = set()
        self.owners: dict[int, NatsClient] = {}
        """By the ids of their outlets."""
        self._id, self._host = id, host
        self._clients: dict[int, NatsClient] = {}
        self._busy: set[NatsClient] = set()
        self._tasks = Tasks()
        self._jetstream = JetStream(host, self._tasks)
        self._is_started = self._is_closing = False
        self.listener = _Listener(address, host.config, self._info_at)
        self.address = str(parse_address(self.listener.address))

    def start(self) -> None:
        self._is_started = True
        if node := self._host.node:
            node.on_members(self.listener.renew_info)
        self.listener.renew_info()
        dispatcher = self._host.dispatcher
        self.listener.bind(dispatcher.mailbox, dispatcher.add(self._accept))

    def _info_at(self, address: str) -> dict[str, Any]:
        config, own = self._host.config, parse_address(address)
        settings, node = settings_of(config), self._host.node
        info = {
            "server_id": self._id,
            "server_name": f"rbmq-{self._id}",
            "version": _VERSION,
            "proto": 1,
            "host": own.host,
            "port": own.port,
            "headers": True,
            "max_payload": settings.max_message_size,
        }
        flags = {
            "jetstream": settings.data_dir is not None,
            "auth_required": bool(self._host.admission.users),
            "tls_required": config.tls is not None,
            "ldm": self._is_closing,
            "connect_urls": node and self._is_started and node.nats_addresses(self._is_closing),
        }
        return info | {key: value for key, value in flags.items() if value}

    # Clients

    def _accept(self, token: int) -> None:
        turn, dispatcher = time.monotonic() + _TURN, self._host.dispatcher
        while not self._is_closing and (link := self.listener.poll_link()):
            id = dispatcher.add(self._hear)
            self._clients[id] = NatsClient(
                link, id, self._host, self.owners, lambda: self._info_at(self.address)
            )
            link.bind(dispatcher.mailbox, id)
            if time.monotonic() > turn:
                self.listener.bind(dispatcher.mailbox, token)
                break

    def _hear(self, token: int) -> None:
        client, turn = self._clients[token], time.monotonic() + _TURN
        while client not in self._busy and (call := client.link.call()):
            try:
                work = self._carry_out(client, call)
            except Exception as error:
                self._give_up(client, error)
                work = None
            if work:
                self._busy.add(client)
                self._tasks.spawn(self._finish_later(client, work))
                break
            client.link.finish_call()
            if time.monotonic() > turn:
                break  # Its next call has been posted, behind those of the others.
        if (state := client.link.state()).is_over:
            if state.fault:
                _log.warning("cut off the NATS client %r: %s", client.label, state.fault)
            self._forget(client)

    def _carry_out(self, client: NatsClient, call: Call) -> Awaitable[None] | None:
        """Returns the rest of the work, if it has to wait."""
        match call.verb:
            case "connect":
                client.connect(call.parts[0])
                if client.is_admitted:
                    self.admitted.add(client)
            case "sub":
                client.subscribe(*call.parts)
                # What it sends next may be a request, to be answered through another broker.
                if client.unsettled and not call.is_followed and (node := self._host.node):
                    outlets, client.unsettled = client.unsettled, []
                    return node.crossing.settle_outlets(outlets)
            case "unsub":
                client.unsubscribe(call.parts[0], call.most)
            case "jetstream":
                return self._jetstream.carry_out(client, *call.parts)
        return None

    async def _finish_later(self, client: NatsClient, work: Awaitable[None]) -> None:
        try:
            await work
        except Exception as error:
            self._give_up(client, error)
        self._busy.discard(client)
        client.link.finish_call()

    def _give_up(self, client: NatsClient, error: Exception) -> None:
        if not isinstance(error, Error):
            _log.error("failed to serve the NATS client %r", client.label, exc_info=error)
        if not client.link.state().is_over:
            client.hang_up(f"the broker failed to serve it: {error}")

    def _forget(self, client: NatsClient) -> None:
        del self._clients[client.id]
        self.admitted.discard(client)
        self._host.dispatcher.remove(client.id)
        self._jetstream.forget(client)
        client.close()
        self._host.admission.unseat(client)
        self._host.inlets.orphan(client)

    # Stopping

    async def begin_closing(self) -> None:
        """A NATS client never sends a message again, so those that only publish are made to leave
        while their messages are still taken."""
        self._is_closing = True
        self.listener.close()
        for client in self.admitted:
            client.send_info()
        links = [client.link for client in self._clients.values() if not client.has_subscriptions]
        await self._see_out(links)

    async def deliver(self, until: Callable[[Callable[[], bool]], Awaitable[None]]) -> None:
        """Once nothing more is routed. `until` waits for as long as the broker may."""
        self._jetstream.stop()
        links = [client.link for client in self._clients.values()]
        await until(lambda: all(s.is_over or not s.unsent for s in map(NatsLink.state, links)))
        await self._see_out(links)

    async def _see_out(self, links: list[NatsLink]) -> None:
        deadline = time.monotonic() + _LEAVING_TIME
        for link in links:
            link.dismiss()
        while not all(link.state().is_over for link in links) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL)

    async def end_tasks(self) -> None:
        await end_all(self._tasks)

    def close(self) -> None:
        self.listener.close()
        for client in list(self._clients.values()):
            if unsent := client.link.state().unsent:
                _log.warning("closing with %d bytes not delivered to %r", unsent, client.label)
            self._forget(client)
