import pytest

from examples import pipeline


@pytest.mark.slow
def test_the_pipeline_example_finds_the_totals_of_january(spark, tmp_path, capsys):
    assert pipeline.run(spark, tmp_path, months=1)
    assert "The log has 27,004 flights." in capsys.readouterr().out


def test_the_pipeline_example_fails_on_a_total_that_is_wrong_or_missing():
    expected = {("JFK", "2013-01-01"): (2, 1, 400)}
    assert not pipeline.report({("JFK", "2013-01-01"): (1, 1, 400)}, expected)
    assert not pipeline.report({}, expected)
