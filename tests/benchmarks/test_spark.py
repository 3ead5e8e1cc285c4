import json

import pytest

from benchmarks import spark_sink, spark_source

pytestmark = pytest.mark.slow


def test_the_sinks_benchmark_reports_both_ratios_with_and_without_a_subscriber(spark, capsys):
    results = json.loads(json.dumps(spark_sink.measure(spark, 1000, repeats=1)))
    spark_sink.report(results)
    printed = capsys.readouterr().out
    (ceiling,) = results["rows_per_second"]["mapInArrow that does nothing"]
    for audience in ("no subscriber", "one subscriber"):
        (ours,) = results["rows_per_second"][f"RBMQWriter, {audience}"]
        (redis,) = results["rows_per_second"][f"Redis, {audience}"]
        assert (
            f"With {audience}: {ours / ceiling:.0%} of a mapInArrow that does nothing, "
            f"{ours / redis:.1f} times the Redis writer"
        ) in printed


@pytest.mark.parametrize(
    ("cases", "writer"), [(spark_sink.rbmq_cases, "RBMQWriter"), (spark_sink.redis_cases, "Redis")]
)
def test_the_sinks_benchmark_fails_when_rows_are_missing(spark, cases, writer):
    with cases(spark_sink.make_rows(spark, 999), 1000) as by_name:
        for audience in spark_sink.AUDIENCES:
            with pytest.raises(SystemExit, match=r"counted \(?999, .*expected \(?1000"):
                by_name[f"{writer}, {audience}"].run()


def test_the_sources_benchmark_reports_a_ratio_with_and_without_headers(spark, capsys):
    results = json.loads(json.dumps(spark_source.measure(spark, 1001, repeats=1)))
    spark_source.report(results)
    printed = capsys.readouterr().out
    for kind in ("no headers", "three headers"):
        (ours,) = results["rows_per_second"][f"rbmq, {kind}"]
        (ceiling,) = results["rows_per_second"][f"Arrow source that reads nothing, {kind}"]
        assert f"With {kind}: {ours / ceiling:.0%} of" in printed
