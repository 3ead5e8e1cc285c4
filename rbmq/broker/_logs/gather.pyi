from collections.abc import Sequence
from pathlib import Path

from rbmq.broker._logs.log import Log, Mark

def gather(
    path: Path,
    logs: tuple[Log, ...],
    patterns: tuple[str, ...],
    count: int,
    max_payload: int,
    mark: Mark,
    share: tuple[Sequence[int], int, int] | None = None,
) -> None: ...
