"""What the harness needs from a message broker and its Python client."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import ClassVar, NamedTuple, Protocol, runtime_checkable

# The payload that ends a run. No measured message is empty.
END = b""
# The `pid` of a system whose clients reach each other directly.
NO_BROKER = 0


class Server(NamedTuple):
    """A broker that is serving. `address` means something only to its own system."""

    address: str
    pid: int


class System(ABC):
    """One broker, and the four programs that exercise it.

    Each program runs in a process of its own, on a pickled copy of this object. Each holds its
    own loop, so that the harness adds no call per message. They make one publish call and
    receive one Python object per message.
    """

    name: str
    # Variables for the processes that run the programs.
    environment: ClassVar[Mapping[str, str]] = {}
    # Whether messages that nobody subscribes to reach the broker, and `publish` waits for that.
    takes_unheard: ClassVar[bool] = True
    # How many processes flood it at once. `subscribe` has to wait for the END of each.
    publishers: int = 1

    @abstractmethod
    def serve(self, size: int) -> AbstractContextManager[Server]:
        """Run a fresh broker on a free port of this machine, for payloads of `size` bytes."""

    @abstractmethod
    def publish(self, address: str, payload: bytes, bursts: Iterable[int]) -> None:
        """Connect; publish as many messages as each burst says; publish END; flush."""

    @abstractmethod
    def subscribe(
        self, address: str, size: int, ready: Callable[[], None], done: Callable[[int], None]
    ) -> None:
        """Call `ready` once live, and `done` with a count at the first payload of another size."""

    @abstractmethod
    def ping(self, address: str, payload: bytes, laps: Iterable[None]) -> None:
        """Connect; for each lap, publish and wait for the echo."""

    @abstractmethod
    def echo(self, address: str, ready: Callable[[], None]) -> None:
        """Call `ready` once live, then publish each ping's payload back, without end."""


class RequestReply(System):
    """A system whose client has a call for request and reply, and two more programs for it."""

    @abstractmethod
    def request(self, address: str, payload: bytes, laps: Iterable[None]) -> None:
        """Connect; for each lap, make a request and wait for its reply."""

    @abstractmethod
    def respond(self, address: str, ready: Callable[[], None]) -> None:
        """Call `ready` once live, then reply to each request with its payload, without end."""


@runtime_checkable
class OpenLoop(Protocol):
    """The two halves of `ping` as separate programs, so that no ping waits for an earlier echo."""

    def send_pings(self, address: str, payload: bytes, bursts: Iterable[int]) -> None:
        """Connect; publish as many pings as each burst says; flush."""

    def receive_pongs(
        self, address: str, ready: Callable[[], None], arrived: Callable[[], None]
    ) -> None:
        """Call `ready` once live, and `arrived` for each echo, without end."""
