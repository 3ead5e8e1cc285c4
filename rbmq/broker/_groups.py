"""Names the groups of live subscribers for the router, and ends the backlogs that nobody takes."""

import logging
import os
from typing import Any

from rbmq._wire.protocol import number_for
from rbmq.broker._access.users import User
from rbmq.broker._alarm import Alarm
from rbmq.broker._dispatcher import LoopDispatcher
from rbmq.broker._routing import Membership
from rbmq.broker._tenants import Tenant, Tenants, full_name

_log = logging.getLogger("rbmq.broker")
# Members often leave, and join, several at a time.
_SETTLING_TIME = 0.02
_MOST_REMEMBERED = 10_000


def settle_backlogs(tenants: Tenants) -> float | None:
    """Finds members for those that have none, or drops them. Returns how soon the next is due."""
    dues = []
    for tenant in tenants:
        dropped, next_due = tenant.router.expire()
        dues += [] if next_due is None else [next_due]
        for group, count in dropped:
            whose = "a group" if group is None else f"the group {full_name(tenant.name, group)!r}"
            _log.warning("dropped %d messages: %s has no member left for them", count, whose)
    return min(dues, default=None)


def group_entries(tenant: Tenant) -> list[dict[str, Any]]:
    """For the statistics."""
    return [
        {"name": name, "tenant": tenant.name or None, "members": members, "backlog": backlog}
        for name, members, backlog, _ in sorted(tenant.router.groups())
        if members or backlog  # Otherwise only other brokers have members.
    ]


class Groups:
    def __init__(self, tenants: Tenants, dispatcher: LoopDispatcher) -> None:
        self._tenants = tenants
        self._key = os.urandom(16)
        self._alarm = Alarm(self._expire)
        self._first_numbers: dict[tuple[str, str], int | None] = {}
        token = dispatcher.add(lambda _: self._alarm.ring_within(_SETTLING_TIME))
        tenants.bind(dispatcher.mailbox, token)

    def membership(
        self, group: str | None, user: User, pattern: str, where: str | None, kind: str = ""
    ) -> Membership | None:
        """Members that differ in `kind` are dealt to apart."""
        if group is None:
            return None
        number = user.own_group(group)
        self._warn_if_split(user, group, number)
        key = number_for(str(number), user.name, pattern, where, kind, key=self._key)
        return Membership(group, number, number_for(user.name), key)

    def close(self) -> None:
        """Once no member is left."""
        self._alarm.cancel()
        for tenant in self._tenants:
            for group, count in tenant.router.expire(at_once=True)[0]:
                name = group and full_name(tenant.name, group)
                _log.warning("closing with %d messages not received by the group %r", count, name)

    def _warn_if_split(self, user: User, group: str, number: int) -> None:
        if len(self._first_numbers) >= _MOST_REMEMBERED:
            self._first_numbers.clear()
        if self._first_numbers.setdefault((user.tenant, group), number) not in (number, None):
            self._first_numbers[user.tenant, group] = None
            _log.warning(
                "the user %r and another each have a group %r, and each of the two gets every "
                "message; to make them one, add it to `groups` of both",
                user.name,
                group,
            )

    def _expire(self) -> None:
        if (next_due := settle_backlogs(self._tenants)) is not None:
            self._alarm.ring_within(next_due)
