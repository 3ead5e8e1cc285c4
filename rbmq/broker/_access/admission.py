"""Finds out whose a new connection is, and whether its tenant has room for it."""

import contextlib
from collections.abc import Iterator

from rbmq.broker._access.limits import BrokerIsFull
from rbmq.broker._access.users import Credentials, Users
from rbmq.broker._client import Guest
from rbmq.broker._router import Charge
from rbmq.broker._tenants import Tenants
from rocketbufs import Error

# Its objects here and in the core, its control messages, and the copies that anybody may have.
_CONNECTION_COST = 32 << 10
# So that a tenant that is full can still be looked into.
_SPARE_FOR_ADMINS = 2


class Admission:
    def __init__(self, users: Users, tenants: Tenants) -> None:
        self.users, self._tenants = users, tenants

    def identify(self, guest: Guest, credentials: Credentials) -> None:
        self.unseat(guest)  # An earlier hello may have been refused.
        guest.user, guest.credentials = self.users.identify(credentials), credentials
        guest.tenant = self._tenants[guest.user.tenant]

    def seat(self, guest: Guest, *, is_admin: bool = False) -> None:
        tenant, most = guest.tenant, guest.tenant.settings.max_connections
        counts = not guest.is_vouched_for  # Otherwise its own connection has been counted.
        if (
            counts
            and most is not None
            and tenant.connections >= most + _SPARE_FOR_ADMINS * is_admin
        ):
            raise BrokerIsFull(
                f"the tenant has {tenant.connections:,} connections to this broker, which is its "
                f"limit; close some, or raise max_connections under [broker.tenants.{tenant.name}]"
            )
        refusal = tenant.router.refusal_of(_CONNECTION_COST, in_reserve=True)
        if refusal and not (is_admin and guest.user.is_operator):
            raise BrokerIsFull(refusal)
        guest.charge = Charge(tenant.router, _CONNECTION_COST)
        tenant.connections += counts

    def unseat(self, guest: Guest) -> None:
        if guest.charge is not None:
            guest.charge = None
            guest.tenant.connections -= not guest.is_vouched_for

    def count(self, guest: Guest, cause: str) -> None:
        """A refusal. Those of strangers go to the default tenant."""
        self._tenants[guest.user.tenant].refused[cause] += 1

    @contextlib.contextmanager
    def counting(self, guest: Guest, cause: str) -> Iterator[None]:
        try:
            yield
        except Error:
            self.count(guest, cause)
            raise
