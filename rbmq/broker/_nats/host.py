"""What the server lends to its NATS clients."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from rbmq.broker._access.admission import Admission
from rbmq.broker._client import Guest
from rbmq.broker._dispatcher import LoopDispatcher
from rbmq.broker._groups import Groups
from rbmq.broker._inlets import Inlets
from rbmq.broker._logs.storage import Storage
from rocketbufs import Config, Connection

if TYPE_CHECKING:
    from rbmq.broker._cluster.node import Node


class Host(NamedTuple):
    config: Config
    admission: Admission
    dispatcher: LoopDispatcher
    inlets: Inlets
    groups: Groups
    storage: "Storage | Node"
    check_open: Callable[[], None]
    """Raises `ConnectionLost` if clients are to try elsewhere or later."""
    check_room: Callable[[], None]
    """The same if there is no place for another connection."""
    enter: Callable[[Connection], Guest]
    """Takes a connection as that of one of our own clients."""

    @property
    def node(self) -> "Node | None":
        return None if isinstance(self.storage, Storage) else self.storage
