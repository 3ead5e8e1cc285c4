"""What one client may ask of the broker, and how many there may be."""

import resource

from rbmq._wire.protocol import Open
from rbmq.broker._client import Client
from rbmq.broker._routing import Outlet
from rocketbufs import ConnectionLost
from rocketnet._core import UsageError, most_handshakes

MOST_BUFFERS = 1024
MOST_BUFFER_BYTES = 8 << 30
MOST_SUBSCRIPTIONS = 250_000
MOST_SUBSCRIPTION_CHARACTERS = 64 << 20
# So that an operator can still look into a broker that is full.
_SPARE_FOR_ADMINS = 8
_MOST_FOR_FILES = 4096


def check_connections(admitted: int, is_admin: bool, configured: int) -> None:
    """Clients never take the descriptors that logs, and newcomers who are to be refused, need."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Those in a handshake, those that have yet to say hello, and those being told of a fault.
    affordable = descriptors - 3 * most_handshakes() - min(descriptors // 8, _MOST_FOR_FILES)
    if admitted >= min(configured, affordable) + (_SPARE_FOR_ADMINS if is_admin else 0):
        limit = "max_connections under [broker]" if configured <= affordable else "its `ulimit -n`"
        raise ConnectionLost(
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


def check_subscriptions(outlet: Outlet, characters: int) -> None:
    if outlet.subscriptions >= MOST_SUBSCRIPTIONS:
        raise UsageError(
            f"a subscriber has at most {MOST_SUBSCRIPTIONS:,} subscriptions; "
            "use wildcards, or several subscribers"
        )
    if outlet.characters + characters > MOST_SUBSCRIPTION_CHARACTERS:
        raise UsageError(
            f"the patterns and filters of a subscriber have at most "
            f"{MOST_SUBSCRIPTION_CHARACTERS:,} characters in all; use several subscribers"
        )
