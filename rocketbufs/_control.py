"""Hands a connection's control messages to a user's callback."""

from collections.abc import Callable
from typing import TypeAlias

from rocketnet import Closed, Connection, ConnectionLost
from rocketnet._core import run_callback

ControlCallback: TypeAlias = Callable[[Connection, bytes], object]


def check_connection(connection: object) -> None:
    if not isinstance(connection, Connection):
        raise TypeError(f"expected a Connection, not {type(connection).__name__}")


def hand_over_messages(
    connection: Connection, end: int, current: Callable[[], ControlCallback | None]
) -> None:
    """Messages wait for a callback, if there is none."""
    try:
        while (callback := current()) and (data := connection._link.take_control(end)) is not None:
            run_callback(callback, connection, data)
    except (Closed, ConnectionLost):
        return
