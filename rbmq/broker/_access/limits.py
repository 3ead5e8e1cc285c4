"""What one client may ask of the broker, and how many there may be."""

import resource

from rbmq._wire.protocol import Open
from rbmq.broker._client import Client
from rbmq.broker._routing import Outlet, cost_of
from rbmq.broker._tenants import Tenant
from rocketbufs import ConnectionLost
from rocketnet._core import UsageError, spare_descriptors

MOST_BUFFERS = 1024
MOST_BUFFER_BYTES = 8 << 30
MOST_SUBSCRIPTIONS = 250_000
MOST_SUBSCRIPTION_CHARACTERS = 64 << 20
# So that an operator can still look into a broker that is full.
_SPARE_FOR_ADMINS = 8
_MOST_FOR_FILES = 4096


class BrokerIsFull(ConnectionLost):
    """It takes no more connections."""


def check_connections(
    admitted: int, is_admin: bool, configured: int, descriptors: int, listeners: int
) -> None:
    """Clients never take the descriptors that logs, and newcomers who are to be refused, need.

    `descriptors` are those of the `admitted` clients and of the one that asks.
    """
    most, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Those in a handshake, those that have yet to say hello, and those being told of a fault.
    affordable = most - (listeners + 2) * spare_descriptors() - min(most // 8, _MOST_FOR_FILES)
    spare = _SPARE_FOR_ADMINS if is_admin else 0
    is_full = admitted >= configured + spare
    if is_full or descriptors > affordable + spare * descriptors // (admitted + 1):
        limit = "max_connections under [broker]" if is_full else "its `ulimit -n`"
        raise BrokerIsFull(
            f"the broker has {admitted:,} connections, which is its limit; "
            f"close some, or raise {limit}"
        )


def check_buffers(client: Client, request: Open) -> None:
    if len(client.buffer_sizes) >= MOST_BUFFERS:
        raise UsageError(
            f"a connection has at most {MOST_BUFFERS:,} buffers; topics need no create_topic, so "
            "keep it for those that must not hold up the others"
        )
    if sum(client.buffer_sizes.values()) + request.size > MOST_BUFFER_BYTES:
        raise UsageError(
            f"the buffers of a connection have at most {MOST_BUFFER_BYTES >> 30} GiB in all; "
            "give create_topic a smaller buffer_size"
        )


def check_subscriptions(tenant: Tenant, outlet: Outlet, pattern: str, where_size: int) -> None:
    if refusal := tenant.router.refusal_of(cost_of(pattern, where_size), in_reserve=False):
        raise UsageError(f"there is no room for another subscription: {refusal}")
    if outlet.subscriptions >= MOST_SUBSCRIPTIONS:
        raise UsageError(
            f"a subscriber has at most {MOST_SUBSCRIPTIONS:,} subscriptions; "
            "use wildcards, or several subscribers"
        )
    if outlet.characters + len(pattern) + where_size > MOST_SUBSCRIPTION_CHARACTERS:
        raise UsageError(
            f"the patterns and filters of a subscriber have at most "
            f"{MOST_SUBSCRIPTION_CHARACTERS:,} characters in all; use several subscribers"
        )
