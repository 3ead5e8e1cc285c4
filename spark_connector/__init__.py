"""Move Spark DataFrames and streams to and from RBMQ, straight on the executors."""

from importlib.util import find_spec as _find_spec

# Spark's mapInArrow wants pandas, although no row passes through it.
if _missing := [name for name in ("pyspark", "pyarrow", "pandas") if _find_spec(name) is None]:
    raise ModuleNotFoundError(
        f"spark_connector needs {', '.join(_missing)}; install rocketbufs with its 'spark' extra "
        '(in a checkout: pip install ".[spark]")',
        name=_missing[0],
    )

from spark_connector._match import match
from spark_connector._register import register
from spark_connector._serving.policy import Scale
from spark_connector._serving.start import serve_matches
from spark_connector._writer import RBMQWriter

__all__ = ["RBMQWriter", "Scale", "match", "register", "serve_matches"]
