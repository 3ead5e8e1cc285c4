"""A quiet Spark session on this machine alone. On a cluster, `spark-submit` takes its place."""

import os
import sys
import time
from collections.abc import Mapping

from pyspark.sql import SparkSession


def start_spark(
    name: str, cores: int | None = None, settings: Mapping[str, str] | None = None
) -> SparkSession:
    """Start Spark on loopback, with all cores unless told otherwise."""
    # Spark's workers must run the Python in which rocketbufs is installed.
    os.environ["PYSPARK_PYTHON"] = sys.executable
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    return (
        SparkSession.builder.appName(name)
        .master(f"local[{cores or '*'}]")
        .config("spark.log.level", "ERROR")
        .config("spark.ui.enabled", "false")
        .config("spark.ui.showConsoleProgress", "false")
        .config(map=dict(settings or {}))
        .getOrCreate()
    )


def wait_for_streams(spark: SparkSession) -> None:
    """After Ctrl-C a query ends with the broker; stopped mid-batch, it prints a Java trace."""
    while spark.streams.active:
        time.sleep(0.1)
