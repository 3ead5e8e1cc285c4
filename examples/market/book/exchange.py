"""Where an exchange's logs are and what they are called, and clients for them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

import rbmq
from examples.market.book.messages import OUTPUTS, Cancelled, Prices, Rejected, Results, Trade

ORDERS = "orders"  # The log, and the first token of its topics.

_TYPES: dict[str, Any] = {"trades": Trade, "prices": Prices, "notices": Cancelled | Rejected}


@dataclass(frozen=True)
class Exchange:
    """All exchanges on a broker match the same orders. So one with a new `name` is a replay."""

    address: str
    config: rbmq.Config
    name: str = "book"

    def log(self, kind: str) -> str:
        return f"{self.name}-{kind}"

    def topic(self, *tokens: str) -> str:
        return ".".join((self.name, *tokens))

    def admin(self, timeout: float | None = 10) -> rbmq.Admin:
        return rbmq.Admin(self.address, config=self.config, timeout=timeout)

    def publisher(self) -> rbmq.Publisher:
        return rbmq.Publisher(self.address, config=self.config, name=self.name)

    def reader(self, kind: str, start: int = 0, end: int | None = None) -> rbmq.Subscriber:
        pattern = self.topic(kind, ">") if kind in OUTPUTS else self.topic(kind)
        return rbmq.Subscriber(
            self.address, pattern, log=self.log(kind), start=start, end=end, config=self.config
        )

    def entry(self, admin: rbmq.Admin, kind: str) -> dict[str, Any]:
        """What `Admin.logs` says of one of its logs."""
        for entry in admin.logs():
            if entry["name"] == self.log(kind):
                return entry
        raise rbmq.LogError(f"there is no log {self.log(kind)!r}; call Exchange.create_logs")

    def end(self, admin: rbmq.Admin, kind: str) -> int:
        return int(self.entry(admin, kind)["next_offset"])

    def create_logs(self) -> None:
        """Leaves those that exist as they are."""
        wanted: dict[str, dict[str, Any]] = {
            ORDERS: {"topics": [f"{ORDERS}.>"]},
            self.log("journal"): {"topics": [self.topic("journal")]},
            self.log("checkpoints"): {"topics": [self.topic("checkpoints")], "max_size": "256MiB"},
        }
        wanted |= {self.log(kind): {"topics": self.kept_topics(kind, "none")} for kind in OUTPUTS}
        with self.admin() as admin:
            for name in wanted.keys() - {entry["name"] for entry in admin.logs()}:
                admin.create_log(name, **wanted[name])

    def kept_topics(self, kind: str, writer: str) -> list[str]:
        """Those of an output log that belongs to this writer: its outputs, and its marker."""
        return [self.topic(kind, "*", writer), self.topic("marker", kind, writer)]

    def send(self, messages: Iterable[tuple[str, bytes]]) -> None:
        """Stores each symbol's lines in the log of orders."""
        with self.publisher() as publisher:
            publisher.publish_batch((f"{ORDERS}.{symbol}", lines) for symbol, lines in messages)

    def read(self, kind: str, start: int = 0) -> Iterator[rbmq.Message]:
        """What a log holds at this moment."""
        with self.admin() as admin, self.reader(kind, start, self.end(admin, kind)) as reader:
            yield from reader

    def results(self) -> dict[str, Results]:
        """All that the output logs hold, by symbol."""
        found: dict[str, Results] = {}
        for kind in OUTPUTS:
            decode = msgspec.json.Decoder(_TYPES[kind]).decode
            for message in self.read(kind):
                if (symbol := message.topic.split(".")[-2]) not in found:
                    found[symbol] = Results()
                getattr(found[symbol], kind).append(decode(message.data))
        return found
