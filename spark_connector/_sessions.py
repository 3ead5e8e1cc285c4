"""What differs from one Spark session to another: its version, and whether it is Spark Connect."""

import re
from typing import TYPE_CHECKING

from pyspark.sql import SparkSession

if TYPE_CHECKING:
    from pyspark import SparkContext


def context_of(session: object) -> "SparkContext | None":
    """None under Spark Connect, where even `hasattr` raises in Spark 3.5."""
    return session.sparkContext if isinstance(session, SparkSession) else None


def release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
