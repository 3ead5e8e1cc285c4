"""Rows so large that Spark's 10,000 would not fit one Arrow column."""

import pyarrow as pa
import pytest

from spark_connector import RBMQWriter, _batches, match

ROWS, WIDTH = 10_000, 220_000


@pytest.fixture
def padded(monkeypatch):
    """Any Spark is treated as an older one, whose batches should end at 1 MB."""
    monkeypatch.setattr(_batches, "_COUNTS_BYTES", (99, 0))
    monkeypatch.setattr(_batches, "_MOST_BYTES", 1_000_000)


def test_large_cells_at_any_depth_end_a_batch_and_every_row_keeps_its_place(spark, padded):
    def describe(batches):
        for batch in batches:
            sizes = [batch.nbytes] * batch.num_rows
            yield pa.RecordBatch.from_pydict({"id": batch["id"], "size": sizes})

    cells = ["{}", "binary({})", "array({}, NULL)", "map({}, 1)", "map(1, {})", "struct({})"]
    columns = [
        cell.format(f"repeat('x', if(id div 30 = {n}, 100000, 0))") + f" AS c{n}"
        for n, cell in enumerate(cells)
    ]
    df = spark.range(0, 200, 1, 1).selectExpr("id", "NULL AS nothing", *columns)
    rows = _batches.map_in_arrow(df, describe, "id long, size long").collect()
    assert [row.id for row in rows] == list(range(200))
    assert max(row.size for row in rows) < 1_200_000


def test_the_writer_sends_no_padding(spark, broker, arrived, padded):
    df = spark.range(0, 3, 1, 1).selectExpr(
        "repeat('x', int(id % 2) * 2000000) AS value", "map_entries(map('n', id)) AS headers"
    )
    RBMQWriter(broker.address, "t").write(df)
    assert [(len(m.data), m.headers["n"]) for m in arrived()] == [(0, 0), (2_000_000, 1), (0, 2)]


def test_match_takes_a_struct_whose_fields_cannot_be_named(spark, padded):
    events = spark.range(2).selectExpr("id", "named_struct('a', 'x', 'A', 'y', 'b.`', 'z') AS s")
    wishes = spark.sql("SELECT 7 AS id, 'id = 1' AS where")
    assert [tuple(row) for row in match(events, wishes).collect()] == [(1, ("x", "y", "z"), [7])]


@pytest.mark.slow
def test_the_writer_publishes_more_than_2_gib_from_10_000_rows(spark, broker):
    df = spark.range(0, ROWS, 1, 1).selectExpr(f"repeat(string(id % 10), {WIDTH}) AS value")
    RBMQWriter(broker.address, "t").write(df)
    stats = broker.stats()
    assert (stats["messages_in"], stats["bytes_in"]) == (ROWS, ROWS * WIDTH)


@pytest.mark.slow
def test_match_passes_more_than_2_gib_in_10_000_rows(spark):
    events = spark.range(0, ROWS, 1, 1).selectExpr(
        "id", f"repeat(string(id % 10), {WIDTH}) AS text"
    )
    found = match(events, spark.sql("SELECT 1 AS id, 'TRUE' AS where"))
    assert tuple(found.selectExpr("count(*)", "sum(length(text))").first()) == (ROWS, ROWS * WIDTH)
