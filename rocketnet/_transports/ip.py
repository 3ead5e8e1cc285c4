"""What the transports share: trying each address of a name in turn, and the handshake."""

from collections.abc import Callable

from rocketnet._address import Address
from rocketnet._config import Config
from rocketnet._core.deadline import Deadline
from rocketnet._core.endpoint import Endpoint
from rocketnet._core.link import Link
from rocketnet._errors import Error, Timeout
from rocketnet._resolver import Place

PROBE_TIME = 0.5


def try_each(
    address: Address,
    places: list[Place],
    deadline: Deadline,
    attempt: Callable[[Place, float | None], Link],
) -> Link:
    """Each gets its share of the time, so that one which never answers leaves some to the rest."""
    failures = []
    for index, place in enumerate(places):
        left = deadline.left()
        try:
            return attempt(place, left and left / (len(places) - index))
        except OSError as error:
            failures.append(error)
    # The product's own errors say more than the system's, and a refusal more than no route.
    failure = max(
        failures, key=lambda each: (isinstance(each, Error), type(each) is ConnectionRefusedError)
    )
    if not isinstance(failure, Error) and isinstance(failure, TimeoutError | BlockingIOError):
        raise Timeout(f"timed out connecting to {address}; check the address and the timeout")
    raise failure


def greet(endpoint: Endpoint, config: Config, timeout: float | None) -> Link:
    link = Link.over(endpoint, config)
    try:
        link.await_greeting(timeout)
    except BaseException:
        link.close()
        raise
    return link
