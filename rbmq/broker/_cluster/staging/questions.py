"""What brokers ask each other about stages. Any question may be asked again."""

from msgspec import Struct

from rbmq._wire.admin_requests import Apply
from rbmq._wire.protocol import Ok
from rbmq.broker._logs.log import Mark

STAGES_LOG = "~stages"
REPORT_EVERY = 0.25


class EnterStage(Struct):
    """A publisher has come. `gateway` is an id that its broker draws at each start."""

    name: str
    gateway: str


class StageEntered(Struct):
    key: int
    """For its stream. It tells its records from those of the other stages."""


class ReportStages(Struct):
    """The stages that a broker has publishers for, and those left since its last report."""

    gateway: str
    used: list[str]
    left: list[str]


class StagesRefused(Struct):
    """Why each of these can take no more."""

    reasons: dict[str, str]


class CommitStages(Struct):
    request: Apply
    names: list[str]


class CommitOutcome(Struct):
    answer: Ok | None
    """None while it is under way."""


class FindWriter(Struct):
    """For the leader of a log's shard 0, which has the marks of commits to a lone broker."""

    log: str
    key: int


class WriterFound(Struct):
    mark: Mark | None
