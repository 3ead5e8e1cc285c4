"""Choosing a shard's next leader. Any member of its in-sync set may try, and etcd decides."""

import asyncio
import contextlib
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from rbmq.broker._cluster.shards.context import Context
from rbmq.broker._cluster.shards.copy import Copy
from rbmq.broker._cluster.shards.directory import ShardEntry, path_of
from rbmq.broker._cluster.shards.messages import Poll, Standing
from rocketbufs import Error

_POLL_TIME = 1.0
# Each member waits for those before it, which usually saves etcd all but one transaction.
_STAGGER = 0.05
_RETRY = 0.25


def eligible(members: Collection[str], answers: Mapping[str, Standing]) -> list[str]:
    """Those that are sure to have all that is committed, unless two disks have lost some of it.

    Each member had all of it. One that has restarted may have come back short, unawares, so it
    counts only as the longest of two, or if there is no other to ask.
    """
    whole = {id: each for id, each in answers.items() if each.health != "broken"}
    sure = [id for id, each in whole.items() if each.is_trusted]
    if len(whole) >= 2 or set(members) <= answers.keys():
        longest = max((each.end for each in whole.values()), default=0)
        sure += [id for id, each in whole.items() if each.end == longest and not each.is_trusted]
    return sure


async def elect(context: Context, copy: Copy) -> None:
    """Until it is cancelled, because the shard has a leader."""
    me, directory, clock = context.membership.id, context.directory, asyncio.get_running_loop().time
    began, pause = clock(), 0.0
    if entry := directory.shard(*copy.key):
        order = [
            id for id in entry.copies if id in entry.in_sync and directory.membership.is_working(id)
        ]
        pause = _STAGGER * (order.index(me) if me in order else len(order))
    while True:
        await asyncio.sleep(pause)
        await copy.open()
        # One that hears nobody may be the one that is cut off, so it lets the others go first.
        patience = context.membership.lease * (1 if copy.health == "sound" else 2)
        with contextlib.suppress(Error):
            await _try(context, copy, is_urgent=clock() - began > patience)
        pause = _RETRY


async def _try(context: Context, copy: Copy, *, is_urgent: bool) -> None:
    directory, path = context.directory, path_of(*copy.key)
    if (entry := directory.shard(*copy.key)) is None or directory.leader_of(*copy.key):
        return
    as_polled, poll = directory.shards.unchanged(path), context.term(Poll, copy.key)
    asked = [id for id in entry.in_sync if id in context.membership.present]
    replies = await asyncio.gather(
        *(context.peers.ask(id, poll, Standing, _POLL_TIME) for id in asked), return_exceptions=True
    )
    answers = {id: its for id, its in zip(asked, replies, strict=True) if isinstance(its, Standing)}
    if len(answers) < min(2, len(asked)) and not is_urgent:
        return
    if after := _outcome(context, entry, answers):
        await directory.registry.swap([as_polled], [directory.shards.put(path, after)])


def _outcome(
    context: Context, entry: ShardEntry, answers: Mapping[str, Standing]
) -> ShardEntry | None:
    directory = context.directory
    staying = directory.staying(entry)
    # The disk of a broker that has been removed is not waited for.
    members = [id for id in entry.in_sync if id in answers or not directory.is_removed(id)]

    def rank(id: str) -> tuple[object, ...]:
        answer, is_working = answers.get(id), directory.membership.is_working(id)
        is_sound = answer is not None and answer.health == "sound"
        place = staying.index(id) if id in staying else len(staying)
        return answer is None, not is_working, not is_sound, place

    if not (candidates := eligible(members, answers)):
        return None
    leader = min(candidates, key=rank)
    others = sorted((id for id in entry.in_sync if id != leader), key=rank)
    fit = sum(id in answers and directory.membership.is_working(id) for id in others)
    in_sync = leader, *others[: max(fit, entry.needed - 1)]
    # The session is the answer's: after a restart, the copy may no longer be as it has said.
    session = answers[leader].session
    return replace(entry, epoch=entry.epoch + 1, leader=leader, session=session, in_sync=in_sync)
