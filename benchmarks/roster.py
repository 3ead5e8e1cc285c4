"""Which systems can be measured, and the part that each plays in a comparison."""

from pathlib import Path

from benchmarks.systems.iceoryx2 import Iceoryx2
from benchmarks.systems.nats import Nats
from benchmarks.systems.peer import Peer
from benchmarks.systems.queues.base import NO_LIMIT, JobQueue
from benchmarks.systems.queues.nats import PullConsumer
from benchmarks.systems.queues.rabbitmq import RabbitQueue
from benchmarks.systems.queues.rbmq import RbmqQueue
from benchmarks.systems.queues.redis import ConsumerGroup
from benchmarks.systems.rabbitmq import RabbitMq
from benchmarks.systems.rbmq_aio import RbmqAio
from benchmarks.systems.redis import Redis
from benchmarks.systems.relay import Relay
from benchmarks.systems.zenoh import Zenoh
from benchmarks.systems.zeromq import ZeroMq
from rbmq._bench.rbmq_system import Rbmq
from rbmq._bench.system import System
from rocketbufs import Config

_CONFIGS = Path(__file__).parents[1] / "configs"
_IN_PLACE_FROM = 32 << 10
_OURS = {"rbmq": Rbmq, "rbmq-aio": RbmqAio}
_OTHERS = {
    each.name: each
    for each in (ZeroMq(), Redis(), Nats(), RabbitMq(), Zenoh(), Iceoryx2(), Relay())
}
NAMES = [*_OURS, *_OTHERS]


def systems_named(name: str, configs: list[Path]) -> list[System]:
    """A peer, or RBMQ on each config. Without configs, the shipped ones that work here."""
    if name in _OTHERS:
        return [_OTHERS[name]]
    shipped = ["tcp"] if name == "rbmq-aio" else ["tcp", "shm", *["rdma"] * has_rdma_card()]
    paths = list(dict.fromkeys(configs)) or [_CONFIGS / f"{each}.toml" for each in shipped]
    stems_differ = len({path.stem for path in paths}) == len(paths)
    return [
        _OURS[name](
            f"{name} {path.stem if stems_differ else path}", Config.load(path), _IN_PLACE_FROM
        )
        for path in paths
    ]


def queues_for(system: System, disk: Path) -> list[JobQueue]:
    """The system's work queue, in each of the ways in which it is measured."""
    if type(system) is Rbmq:
        return [RbmqQueue(system.name, system.config)]
    if isinstance(system, Redis):
        unsynced = [ConsumerGroup(batch) for batch in (NO_LIMIT, 1, 100, 1000, 5000)]
        return [*unsynced, ConsumerGroup(1000, synced=True)]
    if isinstance(system, Nats):
        return [PullConsumer(1), PullConsumer(1000), PullConsumer(1000, acks_all=True)]
    if isinstance(system, RabbitMq):
        quorum = [RabbitQueue("quorum", batch, disk) for batch in (NO_LIMIT, 1, 1000)]
        return [*quorum, RabbitQueue("classic", 1000, disk)]
    return []


def role_of(system: System) -> str:
    """`peer`, `local peer`, `limit`, `aio`, or the transport of RBMQ's blocking clients."""
    if isinstance(system, Rbmq):
        return "aio" if isinstance(system, RbmqAio) else system.config.transport
    if isinstance(system, Peer):
        return "peer" if system.crosses_networks else "local peer"
    return "limit"


def has_rdma_card(sysfs: Path = Path("/sys/class/infiniband")) -> bool:
    """Whether a card has an active port. Soft-RoCE and siw name a `parent`, and are no cards."""
    return any(
        (device / "device").exists() and not (device / "parent").exists()
        for device in sysfs.glob("*")
        for state in device.glob("ports/*/state")
        if state.read_text().split()[-1] == "ACTIVE"
    )
