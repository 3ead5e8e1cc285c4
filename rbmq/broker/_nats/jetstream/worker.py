"""The worker that stands for one NATS client in one group."""

import asyncio
import contextlib
import re
import time

from rbmq._wire import protocol
from rbmq._wire.errors import LogError
from rbmq._wire.protocol import INBOX, Flush, Hello, Join, Ready
from rbmq.broker._asker import Asker
from rbmq.broker._nats.client import NatsClient
from rbmq.broker._nats.forms import one_line
from rbmq.broker._nats.host import Host
from rbmq.broker._nats.link import PULLER_RING_SIZE, Puller
from rbmq.broker._router import Charge
from rocketbufs import Connection, ConnectionLost, Error, NotAuthorized

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
# For so long, pulls wait for a log that has no leader, and a client's last answers do.
_PATIENCE = 8.0
_MOST_CONFIRMATIONS = 100_000
COST = PULLER_RING_SIZE + (32 << 10)


class Worker:
    """It is a client of its own broker, which relays it to the log's leader if need be."""

    def __init__(self, client: NatsClient, stream: str, consumer: str, host: Host) -> None:
        self.puller = Puller(client.link, f"{stream}.{consumer}".encode())
        self._client, self._host = client, host
        identity = f"{client.identity} {protocol.number_for(stream, consumer)}"
        self._hello = Hello(
            protocol.VERSION,
            "subscriber",
            client.label,
            identity,
            log=stream,
            token=client.token,
            capabilities=("queues", "handling"),
            certified=client.credentials.names,
        )
        self._join = Join(consumer, pulls=True)
        self._charge = Charge(client.tenant.router, COST)
        self._news = asyncio.Event()
        self._confirmations: list[bytes] = []
        self._asker: Asker | None = None
        self._is_leaving = False

    def confirm(self, subject: bytes) -> None:
        """Answers on `subject` once all the client's answers so far are on disk."""
        if len(self._confirmations) < _MOST_CONFIRMATIONS:
            self._confirmations.append(subject)
        self._news.set()

    def leave(self) -> None:
        self._is_leaving = True
        self._news.set()

    async def run(self) -> None:
        """Until it has left, or the group has refused it."""
        token = self._host.dispatcher.add(lambda _: self._news.set())
        self.puller.bind(self._host.dispatcher.mailbox, token)
        try:
            await self._stay_joined()
        except Error as error:
            code = 403 if isinstance(error, NotAuthorized) else 503
            self.puller.refuse(one_line(f"{code} {error}"))
        finally:
            self._host.dispatcher.remove(token)
            self.puller.close()
            if self._asker:
                self._asker.close(None)

    async def _stay_joined(self) -> None:
        pause, deadline = _FIRST_PAUSE, time.monotonic() + _PATIENCE
        while True:
            try:
                asker = await self._connect()
                pause = _FIRST_PAUSE
                try:
                    return await self._serve(asker)
                except ConnectionLost as error:
                    asker.close(str(error))
                    self._confirmations.clear()
                    deadline = time.monotonic() + _PATIENCE
                    raise
            except ConnectionLost:
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _connect(self) -> Asker:
        if self._asker:
            self._asker.close("it is connecting again")
        near, far = Connection._pair(self._host.config)
        self._host.enter(far).is_vouched_for = True

        def lose(cause: Exception) -> None:
            asker.close(str(cause))
            self._news.set()

        self._asker = asker = Asker(near, self._host.dispatcher, lose)
        self.puller.attach(asker.link, INBOX)
        await asker.call(self._hello, self._join, Ready())
        self.puller.start()
        return asker

    async def _serve(self, asker: Asker) -> None:
        while True:
            self._news.clear()
            state = self.puller.state()
            if state.fault:
                is_deleted = re.search(r"\bdeleted\b", state.fault)
                status = "409 Consumer Deleted" if is_deleted else f"503 {state.fault}"
                return self.puller.refuse(one_line(status))
            if asker.ending:
                raise ConnectionLost(asker.ending)
            if self._confirmations:
                await self._flush(asker)
            elif self._is_leaving:
                # The client may be reconnecting, and then answers on its next connection.
                return asker.close("its NATS client has gone with jobs" if state.has_jobs else None)
            else:
                await self._news.wait()

    async def _flush(self, asker: Asker) -> None:
        """Answers that may not have counted are not confirmed, and the client's wait times out."""
        subjects, self._confirmations = self._confirmations, []
        with contextlib.suppress(LogError):
            if not (await asker.call(Flush())).count:
                for subject in subjects:
                    self._client.link.answer(subject)
