"""Jobs under spark-submit, with executors in processes of their own."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.resources import readings
from tests.support.waiting import WAIT, until

# Three JVMs start before a job's first task does.
SLOW = 10 * WAIT


class Job:
    """One run of a script, whose first argument is `folder`."""

    def __init__(self, script, folder, *arguments, cluster="2,1,1024"):
        self._folder = folder
        self._output = folder / "output"
        with self._output.open("wb") as output:
            self._process = psutil.Popen(
                [
                    Path(os.environ["SPARK_HOME"], "bin", "spark-submit"),
                    *("--master", f"local-cluster[{cluster}]"),
                    *("--conf", f"spark.pyspark.python={sys.executable}"),
                    *("--conf", "spark.ui.enabled=false"),
                    *("--conf", "spark.log.level=WARN"),
                    *(script, folder, *arguments),
                ],
                cwd=folder,
                env={
                    **os.environ,
                    "SPARK_LOCAL_IP": "127.0.0.1",
                    "SPARK_LOCAL_DIRS": str(folder / "scratch"),
                    # A killed JVM leaves its temporary files behind.
                    "JAVA_TOOL_OPTIONS": f"-Djava.io.tmpdir={folder}",
                },
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    @property
    def output(self):
        return self._output.read_text(errors="replace")

    def executors(self):
        return [
            child
            for child, words in readings(psutil.Process.cmdline, self._process.children()).items()
            if any(word.endswith("ExecutorBackend") for word in words)
        ]

    def reach(self, place):
        until(lambda: (self._folder / place).exists() or self._process.poll() is not None, SLOW)
        assert (self._folder / place).exists(), self.output

    def go_on(self, *places):
        for place in places:
            (self._folder / f"{place}, go on").touch()

    def finish(self):
        assert self._process.wait(SLOW) == 0, self.output

    def close(self):
        """kill -9, of the driver first and then of all that it has started."""
        if self._process.poll() is None:
            for process in [self._process, *self._process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait(WAIT)
