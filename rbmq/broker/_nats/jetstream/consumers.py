"""Groups of workers, as durable pull consumers."""

import time
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

import msgspec

from rbmq._wire.admin_requests import DeleteGroup
from rbmq._wire.control import MAX_NAME
from rbmq._wire.patterns import lies_within, overlap
from rbmq._wire.protocol import LONGEST_DELAY, MOST_ATTEMPTS
from rbmq.broker._access.users import User
from rbmq.broker._logs.logs import Logs
from rbmq.broker._logs.queues.terms import Pulling, Terms, takes_all
from rbmq.broker._logs.replies import DefineGroup, DescribeGroups, GroupState, Missing
from rbmq.broker._nats.forms import SECOND, Count
from rbmq.broker._nats.jetstream import errors, streams
from rbmq.broker._nats.jetstream.errors import ApiError, refuse_others

_MOST_FILTERS = 1000
_MOST_SHOWN = 16 << 10
_START = ("deliver_policy", "opt_start_seq", "opt_start_time")
_FILTERS = ("filter_subject", "filter_subjects")
_ONLY_SHOWN = ("description", "metadata", "max_waiting", "num_replicas", "mem_storage")
_ACCEPTED: dict[str, tuple[object, ...] | None] = {
    **dict.fromkeys(("name", "durable_name", "ack_wait", "max_deliver", "max_ack_pending")),
    **dict.fromkeys((*_START, *_FILTERS, *_ONLY_SHOWN)),
    "deliver_policy": ("all", "new", "by_start_sequence", "by_start_time"),
    "ack_policy": ("explicit",),
    "replay_policy": ("instant",),
    "priority_policy": ("none",),
}


class _Config(msgspec.Struct):
    name: str = ""
    durable_name: str = ""
    ack_policy: str = "none"
    ack_wait: Annotated[int, msgspec.Meta(ge=0, le=LONGEST_DELAY * SECOND)] = 0
    max_deliver: Annotated[int, msgspec.Meta(le=MOST_ATTEMPTS)] = -1
    max_ack_pending: Annotated[int, msgspec.Meta(lt=1 << 62)] = -1
    deliver_policy: str = "all"
    opt_start_seq: Count = 0
    opt_start_time: Annotated[datetime, msgspec.Meta(tz=True)] | None = None
    filter_subject: str = ""
    filter_subjects: Annotated[list[str], msgspec.Meta(max_length=_MOST_FILTERS)] = []


class _Request(msgspec.Struct):
    config: dict[str, Any]
    stream_name: str = ""
    action: Literal["", "create", "update"] = ""


def check_stream(logs: Logs, user: User, stream: str) -> None:
    if (shards := streams.settings_of(logs, stream, user).shards) > 1:
        raise ApiError(
            errors.BAD_REQUEST,
            f"consumers are not supported on a log with shards, and {stream!r} has {shards}",
        )


async def find(logs: Logs, user: User, stream: str, name: str | None) -> list[GroupState]:
    """Those that the user may see. With a `name`, that one or none."""
    check_stream(logs, user, stream)
    try:
        groups = (await logs.administer(DescribeGroups(stream, name))).groups
    except Missing:
        return []
    return [each for each in groups if user.is_admin or each.terms.owner in (None, user.name)]


async def info(logs: Logs, user: User, stream: str, name: str) -> dict[str, Any]:
    if not (found := await find(logs, user, stream, name)):
        raise ApiError(errors.NO_CONSUMER, "consumer not found", 404)
    return info_of(stream, found[0])


async def delete(logs: Logs, user: User, stream: str, name: str) -> dict[str, Any]:
    user.check_admin()
    await info(logs, user, stream, name)
    await logs.administer(DeleteGroup(stream, name))
    return {"success": True}


async def create(
    logs: Logs, user: User, stream: str, name: str, given: dict[str, object]
) -> dict[str, Any]:
    """It also updates one. `name` is empty if the subject had none."""
    request = msgspec.convert(given, _Request)
    chosen = {key: value for key, value in request.config.items() if value is not None}
    config = _read(chosen, name)
    if request.stream_name not in ("", stream):
        raise ApiError(errors.OTHER_NAME, "stream name in subject does not match request")
    others = {each.terms.name: each.terms for each in await find(logs, user, stream, None)}
    before, settings = others.pop(name, None), logs.settings_of(stream)
    filters = config.filter_subjects or [*filter(None, [config.filter_subject])]
    # With no filter it gets all that the log will ever keep, if its user may have that.
    patterns = filters or ([">"] if lies_within(">", user.subscribe.patterns) else settings.topics)
    for pattern in patterns:
        user.subscribe.check(pattern)
    shown = {key: chosen[key] for key in (*_START, *_FILTERS, *_ONLY_SHOWN) if chosen.get(key)}
    if len(msgspec.json.encode(shown)) > _MOST_SHOWN:
        raise ApiError(errors.BAD_CONSUMER, "a consumer's config has at most 16 KiB")
    pulling = Pulling(
        config.ack_wait / SECOND or None,
        config.max_ack_pending if config.max_ack_pending > 0 else None,
        (before and before.pulling.created) or time.time(),
        {"deliver_policy": "all"} | shown,
    )
    attempts = config.max_deliver if config.max_deliver > 0 else None
    if before:
        _check_update(before, pulling, filters, settings.topics)
        is_same = pulling == before.pulling and attempts in (None, before.max_attempts)
        if request.action == "create" and before.pulling.created and not is_same:
            raise ApiError(errors.CONSUMER_EXISTS, "consumer already exists")
    elif request.action == "update":
        raise ApiError(errors.NO_CONSUMER_TO_UPDATE, "consumer does not exist")
    elif settings.until_done:
        taken = (pattern for terms in others.values() for pattern, _ in terms.selection)
        if any(overlap(theirs, mine) for theirs in taken for mine in patterns):
            raise ApiError(
                errors.CONSUMERS_OVERLAP, "filtered consumer not unique on workqueue stream"
            )
    terms = user.name, user.is_admin, tuple(patterns), pulling, attempts
    reply = await logs.administer(DefineGroup(stream, name, *terms, *_start_of(config)))
    return info_of(stream, reply.groups[0])


def info_of(stream: str, group: GroupState) -> dict[str, Any]:
    terms, counts, pulling = group.terms, group.counts, group.terms.pulling
    config = {
        "name": terms.name,
        "durable_name": terms.name,
        "deliver_policy": "all",
        "ack_policy": "explicit",
        "ack_wait": round(terms.ack_wait * SECOND),
        "max_deliver": -1 if terms.max_attempts == MOST_ATTEMPTS else terms.max_attempts,
        "replay_policy": "instant",
        "max_waiting": 512,
        "max_ack_pending": pulling.max_ack_pending or -1,
        "num_replicas": 0,
    }
    patterns = sorted({pattern for pattern, _ in terms.selection})
    if not pulling.created and patterns != [">"]:
        config |= {"filter_subjects": patterns} if patterns[1:] else {"filter_subject": patterns[0]}
    created = datetime.fromtimestamp(pulling.created, UTC) if pulling.created else streams.NO_TIME
    received, floor = counts["received"], counts["floor"]
    return {
        "stream_name": stream,
        "name": terms.name,
        "created": created,
        "config": config | pulling.shown,
        "delivered": {"consumer_seq": received, "stream_seq": max(floor, counts["received_to"])},
        "ack_floor": {"consumer_seq": counts["before_floor"], "stream_seq": floor},
        "num_ack_pending": counts["started"],
        "num_redelivered": counts["repeated"],
        "num_waiting": 0,
        "num_pending": counts["pending"],
    }


def _read(given: dict[str, Any], name: str) -> _Config:
    if given.get("deliver_subject"):
        raise ApiError(errors.BAD_CONSUMER, "push consumers are not supported; use a pull consumer")
    if not given.get("durable_name"):
        raise ApiError(
            errors.BAD_CONSUMER, "ephemeral consumers are not supported; give it a durable name"
        )
    refuse_others({"ack_policy": "none"} | given, _ACCEPTED, errors.BAD_CONSUMER)
    config = msgspec.convert(given, _Config)
    if config.durable_name != name or config.name not in ("", name) or len(name) > MAX_NAME:
        raise ApiError(errors.BAD_CONSUMER, "consumer name in subject does not match its config")
    if config.filter_subject and config.filter_subjects:
        raise ApiError(errors.BAD_CONSUMER, "give filter_subject or filter_subjects, not both")
    for policy, key in ("by_start_sequence", "opt_start_seq"), ("by_start_time", "opt_start_time"):
        if (config.deliver_policy == policy) != bool(getattr(config, key)):
            raise ApiError(errors.BAD_CONSUMER, f"{key} and deliver_policy {policy} go together")
    return config


def _check_update(
    before: Terms, pulling: Pulling, filters: list[str], topics: tuple[str, ...]
) -> None:
    starts = ([each.shown.get(key) for key in _START] for each in (before.pulling, pulling))
    if before.pulling.created and next(starts) != next(starts):
        raise ApiError(errors.BAD_CONSUMER, "deliver policy can not be updated", 500)
    selection = frozenset((pattern, None) for pattern in filters or topics)
    both_take_all = takes_all(selection, topics) and takes_all(before.selection, topics)
    if selection != before.selection and not both_take_all:
        raise ApiError(
            errors.BAD_CONSUMER,
            "a change of a consumer's filter is not supported; delete it, or use another name",
        )


def _start_of(config: _Config) -> tuple[int | Literal["earliest", "latest"], int]:
    if config.opt_start_seq:
        return config.opt_start_seq - 1, 0
    if config.opt_start_time:
        return "earliest", max(0, round(config.opt_start_time.timestamp() * 1e6))
    return "latest" if config.deliver_policy == "new" else "earliest", 0
