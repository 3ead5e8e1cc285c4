"""A job that test_cluster.py submits: counts the flights that each subscription matches."""

import json
import sys
from pathlib import Path

from pyspark.sql import SparkSession

from spark_connector import match

folder = Path(sys.argv[1])
spark = SparkSession.builder.getOrCreate()
flights = spark.read.csv(str(folder / "flights.csv"), "carrier string, dep_delay int", header=True)
wheres = {"late": "dep_delay > 60", "united": "carrier = 'UA'", "none": "carrier = 'nobody'"}
subscriptions = spark.createDataFrame(list(wheres.items()), "id string, where string")
ids = match(flights, subscriptions, slices=2).selectExpr("explode(subscription_ids) AS id")
(folder / "counts.json").write_text(json.dumps(dict(ids.groupBy("id").count().collect())))
spark.stop()
