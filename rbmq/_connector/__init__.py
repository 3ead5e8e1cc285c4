"""What `spark_connector` may use, besides the names of `rbmq` itself. It needs pyarrow."""

from rbmq._connector.ranges import ConsumerPlace, LogOffsets, RangeReader
from rbmq._connector.staging import Committer, Staged, StagePublisher, id_of
from rbmq._filter import check_filter, compile_filter
from rbmq._filter.matcher import Matcher
from rbmq._wire.arrow import events_of
from rbmq._wire.encoding import check_pattern, check_topic
from rbmq._wire.history import History, went_back
from rbmq._wire.protocol import check_name
from rbmq._wire.token import Token, token_of
from rocketnet._core import (
    ConfigLike,
    UsageError,
    parse_address,
    parse_addresses,
    portable,
    resolve_config,
)

__all__ = [
    "Committer",
    "ConfigLike",
    "ConsumerPlace",
    "History",
    "LogOffsets",
    "Matcher",
    "RangeReader",
    "StagePublisher",
    "Staged",
    "Token",
    "UsageError",
    "check_filter",
    "check_name",
    "check_pattern",
    "check_topic",
    "compile_filter",
    "events_of",
    "id_of",
    "parse_address",
    "parse_addresses",
    "portable",
    "resolve_config",
    "token_of",
    "went_back",
]
