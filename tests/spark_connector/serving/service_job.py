"""A job that test_executors.py submits. It serves matches, and writes down each batch's figures.

While the file `executors` holds a number, it asks for that many.
"""

import json
import logging
import sys
from pathlib import Path

from pyspark.sql import SparkSession

from spark_connector import Scale, serve_matches
from spark_connector._serving import batch
from spark_connector._serving.executors import Executors

folder, address, *bounds = Path(sys.argv[1]), *sys.argv[2:]


class Reports(logging.Handler):
    def emit(self, record):
        if isinstance(record.args, dict):
            with (folder / "batches").open("a") as file:
                print(json.dumps(record.args), file=file)
        else:
            print(record.getMessage(), flush=True)


def commit_and_maybe_hang(*arguments):
    commit(*arguments)
    if (folder / "hang").exists() and any(arguments[2]):
        (folder / "hang").rename(folder / "committed")
        spark.streams.awaitAnyTermination()


logger = logging.getLogger("spark_connector")
logger.setLevel(logging.INFO)
logger.addHandler(Reports())
commit, batch.commit = batch.commit, commit_and_maybe_hang
spark = SparkSession.builder.getOrCreate()
query = serve_matches(
    *(spark, address),
    events="events",
    subscriptions="subs",
    topic="out",
    checkpoint=folder / "checkpoint",
    scale=Scale(*map(int, bounds)) if bounds else None,
)
executors = Executors(spark.sparkContext)
while not query.awaitTermination(1):
    if (wish := folder / "executors").exists():
        executors.resize(int(wish.read_text()))
        wish.unlink()
