"""Names the groups of live subscribers for the router, and ends the backlogs that nobody takes."""

import logging
import os
from typing import Any

from rbmq._wire.protocol import number_for
from rbmq.broker._access.users import User
from rbmq.broker._alarm import Alarm
from rbmq.broker._dispatcher import LoopDispatcher
from rbmq.broker._router import Router
from rbmq.broker._routing import Membership

_log = logging.getLogger("rbmq.broker")
# Members often leave, and join, several at a time.
_SETTLING_TIME = 0.02


def settle_backlogs(router: Router) -> float | None:
    """Finds members for those that have none, or drops them. Returns how soon the next is due."""
    dropped, next_due = router.expire()
    for group, count in dropped:
        whose = "a group" if group is None else f"the group {group!r}"
        _log.warning("dropped %d messages: %s has no member left for them", count, whose)
    return next_due


class Groups:
    def __init__(self, router: Router, dispatcher: LoopDispatcher) -> None:
        self._router = router
        self._key = os.urandom(16)
        self._alarm = Alarm(self._expire)
        token = dispatcher.add(lambda _: self._alarm.ring_within(_SETTLING_TIME))
        router.bind(dispatcher.mailbox, token)

    def membership(
        self, group: str | None, user: User, pattern: str, where: str | None, kind: str = ""
    ) -> Membership | None:
        """A group's number is the same in every broker, so that clients can return its messages.

        Members that differ in `kind` are dealt to apart.
        """
        if group is None:
            return None
        key = number_for(group, user.name, pattern, where, kind, key=self._key)
        return Membership(group, number_for(group), number_for(user.name), key)

    def entries(self) -> list[dict[str, Any]]:
        """For the statistics."""
        return [
            {"name": each.name, "members": each.members, "backlog": each.backlog}
            for each in sorted(self._router.groups())
            if each.members or each.backlog  # Otherwise only other brokers have members.
        ]

    def close(self) -> None:
        """Once no member is left."""
        self._alarm.cancel()
        for group, count in self._router.expire(at_once=True)[0]:
            _log.warning("closing with %d messages not received by the group %r", count, group)

    def _expire(self) -> None:
        if (next_due := settle_backlogs(self._router)) is not None:
            self._alarm.ring_within(next_due)
