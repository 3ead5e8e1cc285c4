"""JetStream's errors, and the refusal of settings that would not be kept to."""

from collections.abc import Mapping

from rbmq._wire.errors import LogError
from rocketbufs import ConnectionLost, Error, NotAuthorized
from rocketnet._core import Timeout

# JetStream's numbers for them.
BAD_REQUEST = 10003
UNAVAILABLE = 10008
BAD_CONSUMER = 10012
NO_CONSUMER = 10014
BAD_JSON = 10025
UNSUPPORTED = 10051
BAD_STREAM = 10052
OTHER_NAME = 10056
STREAM_EXISTS = 10058
NO_STREAM = 10059
STREAMS_OVERLAP = 10065
NOT_ENABLED = 10076
CONSUMERS_OVERLAP = 10100
CONSUMER_EXISTS = 10148
NO_CONSUMER_TO_UPDATE = 10149


class ApiError(Exception):
    def __init__(self, number: int, description: str, code: int = 400) -> None:
        super().__init__(description)
        self.form = {"code": code, "err_code": number, "description": description}


def api_error(error: Error) -> ApiError:
    if isinstance(error, NotAuthorized):
        return ApiError(BAD_REQUEST, str(error), 403)
    if isinstance(error, ConnectionLost | Timeout):
        return ApiError(UNAVAILABLE, str(error), 503)
    return ApiError(BAD_REQUEST, str(error), 500 if isinstance(error, LogError) else 400)


def refuse_others(
    given: Mapping[str, object], accepted: Mapping[str, tuple[object, ...] | None], number: int
) -> None:
    """`accepted` has the values that a setting may have, or None for any. Clients send a zero for
    what they leave alone, so that passes for any setting, even one that is not known here."""
    for key, value in given.items():
        values = accepted.get(key, ())
        is_zero = not (any(value.values()) if isinstance(value, dict) else value)
        if not is_zero and values is not None and value not in values:
            hint = f"; it can only be {' or '.join(map(repr, values))}" if values else ""
            raise ApiError(number, f"{key[:64]} = {repr(value)[:64]} is not supported{hint}")
