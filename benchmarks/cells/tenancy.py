"""A broker in a process of its own, with tenants that each have one user."""

import contextlib
import logging
import re
import signal
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import rbmq
from benchmarks.cells.growth import allow_many_files
from rbmq._bench.processes import Report, Worker, collect, worker


class Place(NamedTuple):
    """Where the user of one tenant connects. Its token is the tenant's name."""

    address: str
    nats: str
    tenant: str | None

    def options(self, **config: object) -> dict[str, Any]:
        return {"token": self.tenant, "config": rbmq.Config(peer_timeout="10m", **config)}


class SharedBroker(NamedTuple):
    pid: int
    address: str
    nats: str
    others: contextlib.ExitStack

    def start(self, job: Callable[[Place, Report], None], tenant: str | None) -> Worker:
        """Runs `job` in a process of its own, until the broker ends."""
        work = partial(_quietly, job, Place(self.address, self.nats, tenant))
        return self.others.enter_context(worker(tenant or "client", work, {}))

    def memory(self, key: str = "VmRSS") -> int:
        """Resident bytes, or with "VmHWM" the most that it has had."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.findall(rf"{key}:\s*(\d+)", status)[0]) << 10


@contextlib.contextmanager
def shared_broker(
    tenants: Mapping[str, Mapping[str, object]], disk: Path | None = None, **keys: object
) -> Iterator[SharedBroker]:
    """`keys` are more of [broker]. It has a data directory if it is given a `disk`."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=disk)))
        users = {}
        for name in tenants:
            (folder / name).write_text(name)
            rights = {"publish": ">", "subscribe": ">", "admin": True}
            users[name] = {"tenant": name, "token_file": folder / name, **rights}
        keys |= {"tenants": tenants, "users": users, "nats": "127.0.0.1:0"}
        keys["data_dir"] = folder / "data" if disk else None
        config = rbmq.Config(broker=keys, peer_timeout="10m")
        broker = stack.enter_context(worker("broker", partial(_serve, config), {}))
        address, nats = collect([broker])[0]
        yield SharedBroker(broker.pid, address, nats, stack)


def _serve(config: rbmq.Config, report: Report) -> None:
    logging.disable(logging.WARNING)
    allow_many_files()
    with rbmq.Broker("127.0.0.1:0", config=config) as broker:
        report((broker.address, broker.nats_address))
        signal.pause()


def _quietly(job: Callable[[Place, Report], None], place: Place, report: Report) -> None:
    logging.disable(logging.WARNING)
    allow_many_files()
    job(place, report)
