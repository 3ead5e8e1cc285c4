"""`register`, which loads the data source only on a Spark that has its API."""

import pyspark
from pyspark.sql import SparkSession

from rbmq._connector import UsageError
from spark_connector._sessions import context_of, release_of

# The first whose Python sources can limit a micro-batch.
_LEAST_SPARK = (4, 2)
# A Spark Connect session does not tell how many there are.
_ASSUMED_CORES = 8


def require_data_sources(spark: SparkSession, user: str, alternative: str) -> None:
    for version in (pyspark.__version__, spark.version):
        if release_of(version) < _LEAST_SPARK:
            raise UsageError(
                f"{user} needs Spark {_LEAST_SPARK[0]}.{_LEAST_SPARK[1]} or later, and this is "
                f"{version}; upgrade, or {alternative}, which works from 3.5 on"
            )


def register(spark: SparkSession) -> None:
    """Make `format("rbmq")` work in this session: read, readStream, write and writeStream."""
    require_data_sources(spark, 'format("rbmq")', "write with RBMQWriter")
    from spark_connector._format import RBMQFormat

    context = context_of(spark)

    # Spark plans a read in a process that has no session, so the class carries this there.
    class SessionFormat(RBMQFormat):
        cores = context.defaultParallelism if context else _ASSUMED_CORES

    spark.dataSource.register(SessionFormat)
