"""The streaming query whose batches the service runs, and the thread that rescales it."""

import logging
import time
import uuid
from functools import partial

import msgspec
from py4j.protocol import Py4JError
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.streaming.query import StreamingQuery

from rbmq._connector import Daemon
from spark_connector._checkpoints import planned_in_session
from spark_connector._exactly_once import current_batch
from spark_connector._serving.cuts import Cut, source_for
from spark_connector._serving.executors import Executors
from spark_connector._serving.service import Service
from spark_connector._serving.settings import Settings
from spark_connector._serving.store import HadoopFolder

_log = logging.getLogger("spark_connector")


def start_query(spark: SparkSession, settings: Settings, checkpoint: str) -> StreamingQuery:
    context = spark.sparkContext
    service = Service(settings, Executors(context), partial(HadoopFolder, spark, checkpoint))

    def run_batch(frame: DataFrame, batch_id: int) -> None:
        ids = current_batch(context.getLocalProperty)
        ids = ids._replace(planned_at=partial(planned_in_session, spark, ids.query_id, batch_id))
        service.serve(ids, msgspec.json.decode(frame.collect()[0].cut, type=Cut))

    source = f"rbmq_matching_{uuid.uuid4().hex}"
    spark.dataSource.register(source_for(source, settings.events, settings.subscriptions))
    stream = spark.readStream.format(source).load().writeStream.foreachBatch(run_batch)
    query = stream.option("checkpointLocation", checkpoint).start()
    if settings.scale:
        Daemon(partial(_keep_rescaling, service, query), "rbmq-scale").start()
    return query


def _keep_rescaling(service: Service, query: StreamingQuery) -> None:
    while _is_active(query):
        try:
            service.rescale()
        except Py4JError as error:
            if _is_active(query):
                _log.warning("cannot change the number of executors: %s", error)
        time.sleep(1)


def _is_active(query: StreamingQuery) -> bool:
    try:
        return query.isActive and not query._jsq.sparkSession().sparkContext().isStopped()
    except (Py4JError, OSError):  # The JVM has gone.
        return False
