"""Tells JetStream's subjects apart, and answers in its forms."""

import asyncio
import re
from collections.abc import Awaitable, Sequence
from typing import Any

import msgspec

from rbmq._wire.control import MAX_NAME
from rbmq._wire.protocol import LONGEST_DELAY
from rbmq.broker._access.users import User
from rbmq.broker._logs.catalogue import NO_DATA_DIR
from rbmq.broker._logs.tenant_logs import TenantLogs
from rbmq.broker._nats.client import NatsClient
from rbmq.broker._nats.forms import SECOND, Count, Pull, Verdict, one_line, read_object
from rbmq.broker._nats.host import Host
from rbmq.broker._nats.jetstream import consumers, errors, streams
from rbmq.broker._nats.jetstream.errors import ApiError, api_error
from rbmq.broker._nats.jetstream.worker import COST, Worker
from rbmq.broker._settings import settings_of
from rbmq.broker._waiting import Tasks
from rocketbufs import Error
from rocketnet._core import values

_PAGE = 256
_MOST_WORKERS = 1000
_MOST_PULLS = 10_000
_VERDICTS: dict[bytes, Verdict] = {
    b"": "ack",
    b"+ACK": "ack",
    b"+OK": "ack",
    b"+NXT": "ack",
    b"-NAK": "nak",
    b"+TERM": "term",
    b"+WPI": "progress",
}
# The stream, the consumer, the attempt, the sequence, and the time.
_ACK = re.compile(
    rb"\$JS\.ACK\.([^.]+)\.([^.]+)\.([1-9]\d{0,6})\.([1-9]\d{0,17})\.\d+\.(\d{1,20})\..*"
)
_NEXT = re.compile(rb"\$JS\.API\.CONSUMER\.MSG\.NEXT\.([^.]+)\.([^.]+)")


class _Listing(msgspec.Struct):
    offset: Count = 0
    subject: str = ""


class _Delay(msgspec.Struct):
    delay: int = 0


class JetStream:
    """Its owner ends the `tasks` when the broker stops."""

    def __init__(self, host: Host, tasks: Tasks) -> None:
        self._host, self._tasks = host, tasks
        self._workers: dict[NatsClient, dict[tuple[str, str], Worker]] = {}

    def carry_out(
        self, client: NatsClient, subject: bytes, reply: bytes, payload: bytes
    ) -> Awaitable[None] | None:
        """Returns the rest of the work, if what the client sends next has to wait for that."""
        try:
            if ack := _ACK.fullmatch(subject):
                self._acknowledge(client, ack, reply, payload)
            elif pull := _NEXT.fullmatch(subject):
                self._pull(client, self._worker(client, pull[1], pull[2]), reply, payload)
            else:
                return self._answer(client, subject, reply, payload)
        except ApiError as error:
            _tell_status(client, reply, error)
        return None

    def forget(self, client: NatsClient) -> None:
        for worker in self._workers.pop(client, {}).values():
            worker.leave()

    def stop(self) -> None:
        for workers in self._workers.values():
            for worker in workers.values():
                worker.puller.refuse(b"409 Server Shutdown")

    def _logs_of(self, user: User) -> TenantLogs:
        return TenantLogs(self._host.storage.logs, user.tenant)

    # Pulls and acknowledgements

    def _worker(self, client: NatsClient, stream: bytes, consumer: bytes) -> Worker:
        workers = self._workers.setdefault(client, {})
        key = stream.decode(errors="replace"), consumer.decode(errors="replace")
        if key not in workers:
            try:
                consumers.check_stream(self._logs_of(client.user), client.user, key[0])
            except Error as error:
                raise api_error(error) from None
            if len(key[1]) > MAX_NAME:
                raise ApiError(errors.NO_CONSUMER, "consumer not found", 404)
            if len(workers) >= _MOST_WORKERS:
                raise ApiError(errors.BAD_REQUEST, "a connection uses at most 1,000 consumers")
            if refusal := client.tenant.router.refusal_of(COST, in_reserve=False):
                raise ApiError(errors.BAD_REQUEST, refusal, 503)
            workers[key] = Worker(client, *key, self._host)
            self._tasks.spawn(self._run(workers, key))
        return workers[key]

    async def _run(self, workers: dict[tuple[str, str], Worker], key: tuple[str, str]) -> None:
        try:
            await workers[key].run()
        finally:
            del workers[key]

    def _pull(self, client: NatsClient, worker: Worker, reply: bytes, payload: bytes) -> None:
        try:
            is_count = payload.strip().isdigit()
            text = b'{"batch":%s}' % payload if is_count else payload
            chosen = {key: value for key, value in read_object(text).items() if value}
            pull = msgspec.convert(chosen, Pull)
        except msgspec.MsgspecError as error:
            raise ApiError(errors.BAD_REQUEST, f"Bad Request - {error}") from None
        if pull.expires and 2 * pull.idle_heartbeat > pull.expires:
            raise ApiError(errors.BAD_REQUEST, "Bad Request - heartbeat value too large")
        pull.batch = max(pull.batch, 1)
        if pull.idle_heartbeat:
            pull.idle_heartbeat = max(pull.idle_heartbeat, SECOND // 100)
        if reply and not worker.puller.add(reply, pull, _MOST_PULLS):
            raise ApiError(errors.BAD_REQUEST, "Exceeded MaxWaiting", 409)

    def _acknowledge(
        self, client: NatsClient, ack: re.Match[bytes], reply: bytes, payload: bytes
    ) -> None:
        word, _, rest = payload.strip().partition(b" ")
        if (verdict := _VERDICTS.get(word)) is None:
            raise ApiError(errors.BAD_REQUEST, f"the acknowledgement {word!r} is not supported")
        worker = self._worker(client, ack[1], ack[2])
        delay = round(_delay_in(rest) * 1000) if verdict == "nak" else int(ack[5]) // 1000 % 2**32
        reason = rest if verdict == "term" else b""
        worker.puller.answer(int(ack[4]) - 1, int(ack[3]), verdict, delay, reason)
        if word == b"+NXT":
            self._pull(client, worker, reply, rest)
        elif reply:
            worker.confirm(reply)

    # The rest of the API

    async def _answer(
        self, client: NatsClient, subject: bytes, reply: bytes, payload: bytes
    ) -> None:
        words = subject.decode(errors="replace").split(".")[2:]
        answer: dict[str, Any]
        try:
            if settings_of(self._host.config).data_dir is None:
                raise ApiError(errors.NOT_ENABLED, f"JetStream not enabled: {NO_DATA_DIR}", 503)
            answer = await self._serve(client.user, words, payload)
        except msgspec.ValidationError as error:
            answer = {"error": ApiError(errors.BAD_REQUEST, f"bad request: {error}").form}
        except msgspec.DecodeError:
            answer = {"error": ApiError(errors.BAD_JSON, "invalid JSON").form}
        except ApiError as error:
            answer = {"error": error.form}
        except Error as error:
            answer = {"error": api_error(error).form}
        client.link.answer(reply, msgspec.json.encode({"type": _type_of(words)} | answer))

    async def _serve(self, user: User, words: list[str], payload: bytes) -> dict[str, Any]:
        logs = self._logs_of(user)
        match words:
            case ["INFO"]:
                return self._account(user)
            case ["STREAM", "CREATE", name]:
                copies = self._host.node.usual_copies if self._host.node else None
                return await streams.create(logs, user, name, read_object(payload), copies)
            case ["STREAM", "UPDATE", name]:
                return await streams.update(logs, user, name, read_object(payload))
            case ["STREAM", "DELETE", name]:
                return await streams.delete(logs, user, name)
            case ["STREAM", "INFO", name]:
                errors.refuse_others(read_object(payload), {"offset": None}, errors.BAD_REQUEST)
                return await streams.info(logs, user, name)
            case ["STREAM", "NAMES" | "LIST" as how]:
                listing = msgspec.convert(read_object(payload), _Listing)
                names, page = _page(streams.names(logs, user, listing.subject), listing)
                if how == "LIST":
                    names = await asyncio.gather(*(streams.info(logs, user, n) for n in names))
                return page | {"streams": names or None if how == "NAMES" else names}
            case ["CONSUMER", "DURABLE", "CREATE", stream, name]:
                return await consumers.create(logs, user, stream, name, read_object(payload))
            case ["CONSUMER", "CREATE", stream, name, *_]:
                return await consumers.create(logs, user, stream, name, read_object(payload))
            case ["CONSUMER", "CREATE", stream]:
                return await consumers.create(logs, user, stream, "", read_object(payload))
            case ["CONSUMER", "INFO", stream, name]:
                return await consumers.info(logs, user, stream, name[: MAX_NAME + 1])
            case ["CONSUMER", "DELETE", stream, name]:
                return await consumers.delete(logs, user, stream, name[: MAX_NAME + 1])
            case ["CONSUMER", "NAMES" | "LIST" as how, stream]:
                listing = msgspec.convert(read_object(payload), _Listing)
                groups, page = _page(await consumers.find(logs, user, stream, None), listing)
                if how == "NAMES":
                    return page | {"consumers": [each.terms.name for each in groups]}
                return page | {"consumers": [consumers.info_of(stream, each) for each in groups]}
        raise ApiError(errors.UNSUPPORTED, f"{'.'.join(words)[:200]} is not supported")

    def _account(self, user: User) -> dict[str, Any]:
        """Of the logs that this broker keeps or leads, as far as they are the user's to see."""
        logs = self._logs_of(user)
        names = streams.names(logs, user, None)
        entries = [each for each in logs.own_entries(0) if each["name"] in names]
        limits = ("max_memory", "max_storage", "max_streams", "max_consumers", "max_ack_pending")
        more = ("memory_max_stream_bytes", "storage_max_stream_bytes")
        return {
            "memory": 0,
            "storage": sum(each["bytes"] for each in entries),
            "streams": len(names),
            "consumers": sum(len(each["groups"]) for each in entries),
            "limits": dict.fromkeys((*limits, *more), -1) | {"max_bytes_required": False},
            "api": {"total": 0, "errors": 0},
        }


def _tell_status(client: NatsClient, reply: bytes, error: ApiError) -> None:
    """To a pull, 404 would mean that there is no message at present."""
    code = 503 if error.form["code"] == 404 else error.form["code"]
    client.link.answer(reply, headers=b"NATS/1.0 %s\r\n\r\n" % one_line(f"{code} {error}"))


def _delay_in(text: bytes) -> float:
    """In seconds. As in nats-server, one that cannot be read is none."""
    try:
        if text.startswith(b"{"):
            seconds = msgspec.convert(read_object(text), _Delay).delay / SECOND
        else:
            seconds = values.duration(text.decode()) if text else 0
    except (ValueError, msgspec.MsgspecError):
        return 0
    return min(max(seconds, 0), LONGEST_DELAY)


def _page(items: Sequence[Any], listing: _Listing) -> tuple[Sequence[Any], dict[str, Any]]:
    page = {"total": len(items), "offset": listing.offset, "limit": _PAGE}
    return items[listing.offset : listing.offset + _PAGE], page


def _type_of(words: list[str]) -> str:
    kind = [word for word in words if word != "DURABLE"][:2] if words[1:] else ["account", "info"]
    return f"io.nats.jetstream.api.v1.{'_'.join(kind).lower()[:64]}_response"
