"""Only `make test-spark35` collects this file, by naming it."""

import pytest

import spark_connector


def test_register_says_that_the_data_source_needs_a_newer_spark(spark):
    with pytest.raises(ValueError, match=r"needs Spark 4\.2 or later.* this is 3\.5\..*RBMQWriter"):
        spark_connector.register(spark)


def test_serve_matches_says_so_too(spark):
    logs = {"events": "a", "subscriptions": "b", "topic": "c", "checkpoint": "d"}
    with pytest.raises(ValueError, match=r"serve_matches needs Spark 4\.2 or later.* call match"):
        spark_connector.serve_matches(spark, "127.0.0.1:1", **logs)
