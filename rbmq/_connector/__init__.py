"""What `spark_connector` may use, besides the names of `rbmq` itself. It needs pyarrow."""

from rbmq._connector.ranges import ConsumerPlace, LogOffsets, RangeReader
from rbmq._connector.staging import Committer, Staged, StagePublisher, id_of
from rbmq._filter import Compiled, check_filter, compile_filter
from rbmq._filter.matcher import Matcher
from rbmq._filter.regions import Hull, Region, filter_for, region_of
from rbmq._wire.arrow import cells_of, events_of
from rbmq._wire.encoding import check_pattern, check_topic
from rbmq._wire.history import History, went_back
from rbmq._wire.patterns import lies_within, overlap
from rbmq._wire.protocol import MAX_WHERE, check_name
from rbmq._wire.rows import Columns
from rbmq._wire.token import Token, token_of
from rocketnet._core import (
    ConfigLike,
    Daemon,
    UsageError,
    parse_address,
    parse_addresses,
    portable,
    resolve_config,
)

__all__ = [
    "MAX_WHERE",
    "Columns",
    "Committer",
    "Compiled",
    "ConfigLike",
    "ConsumerPlace",
    "Daemon",
    "History",
    "Hull",
    "LogOffsets",
    "Matcher",
    "RangeReader",
    "Region",
    "StagePublisher",
    "Staged",
    "Token",
    "UsageError",
    "cells_of",
    "check_filter",
    "check_name",
    "check_pattern",
    "check_topic",
    "compile_filter",
    "events_of",
    "filter_for",
    "id_of",
    "lies_within",
    "overlap",
    "parse_address",
    "parse_addresses",
    "portable",
    "region_of",
    "resolve_config",
    "token_of",
    "went_back",
]
