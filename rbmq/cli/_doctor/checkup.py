"""What is found out about one transport, and the round trip that shows whether it works."""

import os
from dataclasses import dataclass, field

import rbmq
from rocketbufs import Config

_TIMEOUT = 10
# Too long for RDMA to send inline, so that it passes through registered memory.
_PAYLOAD_SIZE = 2048


@dataclass
class Checkup:
    built: bool = True
    works: bool = False
    findings: list[tuple[str, str]] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        if not self.built:
            return "not built"
        return "built, and works" if self.works else "built, but does not work"

    def note(self, label: str, text: str) -> None:
        self.findings.append((label, text))

    def fault(self, problem: str, fix: str) -> None:
        self.note("fault", problem)
        self.note("fix", fix)

    def try_round_trip(self, address: str, config: Config, fix: str) -> None:
        """Pass a message through a broker of this process. One that arrives makes it work."""
        try:
            _round_trip(address, config)
        except (rbmq.Error, OSError) as error:
            # The product's errors give the way out after the cause, which may be to come here.
            cause, _, way_out = str(error).partition("; ")
            is_of_use = way_out and "rbmq doctor" not in way_out
            self.fault(f"the round trip failed: {cause}", way_out if is_of_use else fix)
        else:
            self.works = True


def examine_on_loopback(transport: str, config: Config) -> Checkup:
    checkup = Checkup()
    checkup.try_round_trip(
        f"{transport}://127.0.0.1:0",
        # The file may be that of a running broker, whose disk, ports, users and name are not ours.
        config.replace(tls=None, broker=Config().broker),
        "bring loopback up with `ip link set lo up`, and let this process open sockets",
    )
    return checkup


def _round_trip(address: str, config: Config) -> None:
    payload = os.urandom(_PAYLOAD_SIZE)
    with (
        rbmq.Broker(address, config=config) as broker,
        rbmq.Subscriber(broker.address, "doctor", config=config, timeout=_TIMEOUT) as subscriber,
        rbmq.Publisher(broker.address, config=config, timeout=_TIMEOUT) as publisher,
    ):
        publisher.publish("doctor", payload, timeout=_TIMEOUT)
        if subscriber.receive(_TIMEOUT).data != payload:
            raise rbmq.ConnectionLost("the message arrived changed")
