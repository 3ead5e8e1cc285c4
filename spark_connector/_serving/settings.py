"""The arguments of `serve_matches`, once they have been checked."""

from typing import NamedTuple

from spark_connector._options import ReadOptions
from spark_connector._publishers import Destination
from spark_connector._serving.policy import Scale


class Settings(NamedTuple):
    events: ReadOptions
    subscriptions: ReadOptions
    destination: Destination
    topic: str
    by_content: bool
    scale: Scale | None
