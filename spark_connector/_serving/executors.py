"""The application's executors, through the driver's JVM, since PySpark does not offer this."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from pyspark import RDD, Broadcast, SparkContext
from pyspark.serializers import NoOpSerializer

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

# Spark refuses a task of more than `spark.rpc.message.maxSize`. A broadcast has no such limit, but
# goes to every executor.
_LARGEST_TASK = 16 << 20


class Core(NamedTuple):
    """Room for one task. In local mode, and while there is no executor, it is on none."""

    executor: str | None
    host: str | None
    number: int


class Executors:
    def __init__(self, context: SparkContext) -> None:
        self._context = context
        self._jvm = cast("Any", context._jvm)
        self._scala = context._jsc.sc()
        self._utils = self._jvm.org.apache.spark.api.python.PythonUtils
        self._removed: set[str] = set()
        """Those that have been told to end, and that Spark still lists."""
        self._is_local = bool(self._scala.isLocal())

    def cores(self) -> list[Core]:
        """Those of the oldest executors come first."""
        if self._is_local:
            return [Core(None, None, each) for each in range(self._context.defaultParallelism)]
        listed = self._scala.statusStore().executorList(True)
        summaries = {each.id(): each for each in map(listed.apply, range(listed.size()))}
        self._removed &= summaries.keys()
        cores = []
        for id in sorted(summaries.keys() - self._removed - {"driver"}, key=lambda x: (len(x), x)):
            host = summaries[id].hostPort().rpartition(":")[0]
            cores += [Core(id, host, each) for each in range(summaries[id].maxTasks())]
        return cores

    def ids(self) -> list[str]:
        return list(dict.fromkeys(each.executor for each in self.cores() if each.executor))

    def resize(self, count: int) -> None:
        """Asks the cluster's manager for that many, and ends the youngest of any others."""
        if surplus := self.ids()[count:]:
            # Ending one lowers the number that is asked for, so that no other takes its place.
            self._request(count + len(surplus))
            self._scala.killExecutors(self._utils.toSeq(surplus))
            self._removed.update(surplus)
        self._request(count)

    def map(
        self, function: Callable[[_Task], _Result], items: Sequence[_Task], size: int
    ) -> list[_Result]:
        """One job, on any executors. The items have about `size` bytes in all."""
        tasks = max(self._context.defaultParallelism, size // _LARGEST_TASK)
        return self._context.parallelize(items, tasks).map(function).collect()

    def run(
        self, function: Callable[[_Task], _Result], tasks: Sequence[tuple[Core, _Task]]
    ) -> list[_Result]:
        """One job. Spark runs each task on its core's executor, unless that is dead or busy."""
        pairs = []
        large: dict[bytes, Broadcast[bytes]] = {}
        for number, (core, task) in enumerate(tasks):
            if len(data := pickle.dumps(task)) > _LARGEST_TASK:
                large[b"%d" % number], data = self._context.broadcast(data), b"%d" % number
            places = [f"executor_{core.host}_{core.executor}"] if core.executor else []
            pairs.append(self._jvm.scala.Tuple2(data, self._utils.toSeq(places)))

        def run_one(data: bytes) -> _Result:
            return function(pickle.loads(large[data].value if data in large else data))

        anything = self._jvm.scala.reflect.ClassTag.Any()
        placed = self._scala.makeRDD(self._utils.toSeq(pairs), anything).toJavaRDD()
        try:
            return RDD(placed, self._context, NoOpSerializer()).map(run_one).collect()
        finally:
            for each in large.values():
                each.destroy()

    def _request(self, count: int) -> None:
        self._scala.requestTotalExecutors(count, 0, self._utils.toScalaMap({}))
