"""Logs, as streams."""

from typing import Any

import msgspec
from msgspec.structs import replace

from rbmq._wire.log_settings import LogSettings
from rbmq._wire.patterns import overlap
from rbmq.broker._access.users import User
from rbmq.broker._logs.logs import Logs, essence
from rbmq.broker._nats.forms import SECOND
from rbmq.broker._nats.jetstream import errors
from rbmq.broker._nats.jetstream.errors import ApiError, refuse_others

NO_TIME = "0001-01-01T00:00:00Z"
_DUPLICATE_WINDOW = 120 * SECOND
_UNLIMITED = ("max_consumers", "max_msgs", "max_msgs_per_subject", "max_msg_size")
_ACCEPTED: dict[str, tuple[object, ...] | None] = {
    **dict.fromkeys(("name", "subjects", "max_age", "max_bytes", "num_replicas")),
    **dict.fromkeys(_UNLIMITED, (-1,)),
    "retention": ("limits", "workqueue"),
    "discard": ("old",),
    "duplicate_window": (_DUPLICATE_WINDOW,),
    # These change nothing that is delivered: no message can be purged, deleted or got by itself.
    "storage": ("file", "memory"),
    "persist_mode": ("default", "async"),
    **dict.fromkeys(("description", "metadata", "compression")),
    **dict.fromkeys(("deny_delete", "deny_purge", "allow_direct")),
    "allow_msg_ttl": None,  # Every log does.
}


class _Config(msgspec.Struct):
    name: str = ""
    subjects: list[str] = []
    retention: str = "limits"
    max_age: int = 0
    max_bytes: int = -1
    num_replicas: int = 0


def settings_of(logs: Logs, name: str, user: User) -> LogSettings:
    if name not in logs.settings:
        raise ApiError(errors.NO_STREAM, "stream not found", 404)
    return logs.settings[name] if user.is_admin else logs.settings_of(name, user)


async def create(
    logs: Logs, user: User, name: str, given: dict[str, object], copies: int | None
) -> dict[str, Any]:
    """It gets `copies` if it asks for no number."""
    settings, before = LogSettings.read(**_changes_in(name, given)), logs.settings.get(name)
    if before is None:
        user.check_admin()
        _check_overlap(logs, name, settings)
        await logs.create(name, replace(settings, copies=settings.copies or copies))
    else:
        # Programs often make sure of their stream as they start, and that needs no admin.
        settings_of(logs, name, user)
        copies = settings.copies if (settings.copies or 1) > 1 else before.copies
        settings = replace(settings, copies=copies, shards=before.shards)
        if essence(settings) != essence(before):
            raise ApiError(
                errors.STREAM_EXISTS, "stream name already in use with a different configuration"
            )
    return await info(logs, user, name) | {"did_create": before is None}


async def update(logs: Logs, user: User, name: str, given: dict[str, object]) -> dict[str, Any]:
    user.check_admin()
    settings_of(logs, name, user)
    changes = _changes_in(name, given)
    _check_overlap(logs, name, LogSettings.read(**changes))
    await logs.update(name, changes)
    return await info(logs, user, name)


async def delete(logs: Logs, user: User, name: str) -> dict[str, Any]:
    user.check_admin()
    settings_of(logs, name, user)
    await logs.delete(name)
    return {"success": True}


def names(logs: Logs, user: User, subject: object) -> list[str]:
    visible = sorted(logs.settings) if user.is_admin else logs.readable_by(user)
    return [
        name
        for name in visible
        if not subject or any(overlap(str(subject), each) for each in logs.settings[name].topics)
    ]


async def info(logs: Logs, user: User, name: str) -> dict[str, Any]:
    settings = settings_of(logs, name, user)
    entry = await logs.entry(name)
    first, end, groups = entry["first_offset"], entry["next_offset"], entry["groups"]
    messages = end - first
    if settings.until_done and groups:
        messages = min(messages, sum(each["waiting"] + each["in_hand"] for each in groups))
    config = {
        "name": name,
        "subjects": settings.topics,
        "retention": "workqueue" if settings.until_done else "limits",
        **dict.fromkeys(_UNLIMITED, -1),
        "max_bytes": settings.max_size or -1,
        "max_age": round((settings.max_age or 0) * SECOND),
        "discard": "old",
        "storage": "file",
        "num_replicas": settings.copies or 1,
        "duplicate_window": _DUPLICATE_WINDOW,
        **dict.fromkeys(("allow_direct", "mirror_direct", "sealed", "allow_rollup_hdrs"), False),
        **dict.fromkeys(("deny_delete", "deny_purge"), False),
    }
    state = {
        "messages": messages,
        "bytes": entry["bytes"],
        "first_seq": first + 1 if end else 0,
        "first_ts": NO_TIME,
        "last_seq": end,
        "last_ts": NO_TIME,
        "consumer_count": len(groups),
    }
    return {"config": config, "created": NO_TIME, "state": state}


def _changes_in(name: str, given: dict[str, object]) -> dict[str, object]:
    refuse_others(given, _ACCEPTED, errors.BAD_STREAM)
    config = msgspec.convert(given, _Config)
    if config.name not in ("", name):
        raise ApiError(errors.OTHER_NAME, "stream name in subject does not match request")
    changes: dict[str, object] = {
        "topics": config.subjects or [name],
        "max_age": config.max_age / SECOND or None,
        "max_size": config.max_bytes if config.max_bytes > 0 else None,
        "until_done": config.retention == "workqueue",
    }
    return changes | ({"copies": config.num_replicas} if config.num_replicas else {})


def _check_overlap(logs: Logs, name: str, settings: LogSettings) -> None:
    others = (t for other, its in logs.settings.items() if other != name for t in its.topics)
    if any(overlap(theirs, mine) for theirs in others for mine in settings.topics):
        raise ApiError(errors.STREAMS_OVERLAP, "subjects overlap with an existing stream")
