"""What is found out about one transport, and the round trip that shows whether it works."""

import os
from dataclasses import dataclass, field

from rocketbufs import Config, Connection, ConnectionLost, Error, Listener, RIn, ROut

_TIMEOUT = 10
_BID = 1
# Too long for RDMA to copy, so that it is sent from a registered ring.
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
        """Pass a message over a connection to this process. One that arrives makes it work."""
        try:
            _round_trip(address, config)
        except (Error, OSError) as error:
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
        config.replace(tls=None),
        "bring loopback up with `ip link set lo up`, and let this process open sockets",
    )
    return checkup


def _round_trip(address: str, config: Config) -> None:
    """With no broker: RDMA has no loopback, and others could reach one."""
    payload = os.urandom(_PAYLOAD_SIZE)
    with (
        Listener(address, config=config) as listener,
        RIn(Connection(listener.address, config=config, timeout=_TIMEOUT)) as rin,
        ROut(listener.accept(_TIMEOUT)) as out,
    ):
        out.create_buffer(_BID)
        rin.subscribe(_BID, timeout=_TIMEOUT)
        out.write(_BID, payload, timeout=_TIMEOUT)
        if bytes(rin.receive(_TIMEOUT)[1]) != payload:
            raise ConnectionLost("the message arrived changed")
