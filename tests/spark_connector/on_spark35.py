"""Only `make test-spark35` collects this file, by naming it."""

import pytest

import spark_connector


def test_register_says_that_the_data_source_needs_a_newer_spark(spark):
    with pytest.raises(ValueError, match=r"needs Spark 4\.2 or later.* this is 3\.5\..*RBMQWriter"):
        spark_connector.register(spark)
