"""When Spark planned a micro-batch, in milliseconds since 1970, or None if that cannot be read.

A replay keeps the time that the checkpoint has for its batch. A checkpoint that has lost its
offsets gives the same id to a new batch, and only the time tells the two apart.
"""

import re
from pathlib import Path
from typing import Any


def planned_in_session(session: Any, query_id: str, batch_id: int) -> int | None:
    """Through the driver's JVM, which knows where the checkpoint is and reads any file system."""
    from py4j.protocol import Py4JError  # A client of Spark Connect may lack it.

    jvm, own = session._jvm, session._jsparkSession
    try:
        queries = own.sharedState().activeStreamingQueries()
        root = queries.get(jvm.java.util.UUID.fromString(query_id)).resolvedCheckpointRoot()
        path = jvm.org.apache.hadoop.fs.Path(root, f"offsets/{batch_id}")
        stream = path.getFileSystem(own.sessionState().newHadoopConf()).open(path)
        try:
            return _time_in(stream.readAllBytes())
        finally:
            stream.close()
    except Py4JError:
        return None


def planned_in_folder(checkpoint: str | None, batch_id: int) -> int | None:
    """For a process that has no session, and so reaches only this machine's files."""
    if checkpoint is None:
        return None
    try:
        return _time_in(Path(checkpoint.removeprefix("file:"), f"offsets/{batch_id}").read_bytes())
    except OSError:
        return None


def _time_in(offsets: bytes) -> int | None:
    found = re.search(rb'"batchTimestampMs":(\d+)', offsets)
    return int(found[1]) if found else None
