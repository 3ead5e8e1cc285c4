"""A stream's offsets, as checkpoints keep them: one position for each shard of the log."""

from collections.abc import Sequence
from typing import Any

import msgspec

from rbmq import LogError
from rbmq._connector import went_back
from spark_connector._log_ranges import Extent, report_loss
from spark_connector._options import ReadOptions

# A log with one shard keeps to the first version, so that earlier releases can read its checkpoint.
_ONE_SHARD, _SHARDED = 1, 2


class Position(msgspec.Struct, frozen=True):
    """Spark keeps only where each batch ends. To replay the first it asks for the initial offset
    again, when "latest" has moved on. So the end of a batch also says where that batch began.
    """

    log_id: str
    offset: int
    began: int | None = None
    """None in the initial offset, which ends no batch."""
    epoch: str | None = None
    """That of the message before `offset`, if it is known."""

    @classmethod
    def within(cls, extent: Extent, offset: int, began: int | None = None) -> "Position":
        return cls(extent.log_id, offset, began, extent.history.epoch_before(offset))


def encode(positions: Sequence[Position]) -> dict[str, Any]:
    shards = [msgspec.structs.asdict(each) for each in positions]
    if len(shards) == 1:
        return {"version": _ONE_SHARD, **shards[0]}
    return {"version": _SHARDED, "shards": shards}


def decode(offset: dict[str, Any]) -> list[Position]:
    if (version := offset.get("version")) not in (_ONE_SHARD, _SHARDED):
        raise LogError(
            f"the checkpoint has the offset {offset}, which is not of version {_ONE_SHARD} or "
            f"{_SHARDED}; run the release of rocketbufs that wrote it, or a later one, or start a "
            "new checkpoint"
        )
    return msgspec.convert(offset["shards"] if version == _SHARDED else [offset], list[Position])


def resume(options: ReadOptions, positions: Sequence[Position], extent: Extent) -> int:
    """Where a shard goes on from the checkpoint's positions."""
    if extent.shard >= len(positions):
        return 0  # The log was made again with more shards, which the first one has reported.
    at = positions[extent.shard]
    if at.log_id != extent.log_id:
        loss = f"it was deleted and made again, and had been read up to offset {at.offset}"
        began = 0
    elif at.offset > extent.next:
        loss = f"it now ends at {extent.next}, but had been read up to offset {at.offset}"
        began = extent.next if at.epoch is None else extent.history.fork(at.offset, at.epoch)
    elif not extent.history.has(at.offset, at.epoch):
        loss = f"it {went_back(at.offset)}, the last one read"
        began = extent.history.fork(at.offset, at.epoch)
    else:
        return at.offset
    report_loss(options, extent, loss)
    return began
