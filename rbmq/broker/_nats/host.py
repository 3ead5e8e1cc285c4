"""What the server lends to its NATS clients."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from rbmq.broker._access.users import User
from rbmq.broker._dispatcher import LoopDispatcher
from rbmq.broker._groups import Groups
from rbmq.broker._inlets import Inlets
from rbmq.broker._logs.storage import Storage
from rbmq.broker._router import Router
from rocketbufs import Config, Connection

if TYPE_CHECKING:
    from rbmq.broker._cluster.node import Node


class Host(NamedTuple):
    config: Config
    router: Router
    dispatcher: LoopDispatcher
    inlets: Inlets
    groups: Groups
    storage: "Storage | Node"
    admit: Callable[[str | None, str | None, bool], User]
    """Takes a token, a user's name, and whether the connection is new."""
    enter: Callable[[Connection], object]
    """Takes a connection as that of one of our own clients."""
    note_forbidden: Callable[[], None]

    @property
    def node(self) -> "Node | None":
        return None if isinstance(self.storage, Storage) else self.storage
