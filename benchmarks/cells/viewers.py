"""How much video a delivery server gives its viewers over TLS, with the CPU that intake leaves."""

import contextlib
import http.client
import itertools
import json
import ssl
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from benchmarks.cells.video import CHUNK_BYTES, Site, VideoIntake, chunk_of_video
from rbmq._bench.cells import SECONDS_TO_DRAIN, Figures
from rbmq._bench.processes import RunFailed, cpu_seconds
from rbmq._bench.system import System

# Enough that the server has another request at hand whenever it finishes one.
_CONNECTIONS = 4
# Viewers that have used up the server's time stay away this long, and then come in a burst.
_PAUSE = 0.02
# The video goes on for this much longer than the viewers, who start a little late.
_SECONDS_TO_SPARE = 0.3
_GIGABITS = CHUNK_BYTES * 8 / 1e9


@dataclass(frozen=True)
class Viewers:
    """Viewers fetch playlists and chunks for as long as the server keeps within `share` of a core.

    The share stands for a machine of the server's own, which intake and viewers saturate together.
    Without it, the limit would be the viewers and the source, who run on this machine too.
    """

    intake: VideoIntake
    share: float

    @property
    def name(self) -> str:
        return f"viewers of {self.intake.name}, on {self.share:.0%} of a core"

    def suits(self, system: System) -> bool:
        return self.intake.suits(system)

    def run(self, system: System, seconds: float) -> Figures:
        with (
            self.intake.running(system, seconds + _SECONDS_TO_SPARE) as site,
            contextlib.ExitStack() as stack,
        ):
            viewers = [
                stack.enter_context(contextlib.closing(_Viewer(site))) for _ in range(_CONNECTIONS)
            ]
            try:
                figures = self._watch(site, viewers, seconds)
            except (OSError, http.client.HTTPException) as error:
                raise RunFailed(f"a viewer lost the delivery server: {error!r}") from None
            site.finish()
        return figures

    def _watch(self, site: Site, viewers: "list[_Viewer]", seconds: float) -> Figures:
        deadline = time.monotonic() + site.warm_chunks / self.intake.rate + SECONDS_TO_DRAIN
        while (received := min(each.chunks_received() for each in viewers)) < site.warm_chunks:
            if time.monotonic() > deadline:
                raise RunFailed("the video did not reach the delivery server")
            time.sleep(_PAUSE)
        start, cpu_before = time.monotonic(), cpu_seconds(site.pid)
        turns = itertools.count()

        def streams() -> Iterator[str]:
            yield f"s{next(turns) % self.intake.streams}"
            while (elapsed := time.monotonic() - start) < seconds:
                if cpu_seconds(site.pid) - cpu_before > self.share * elapsed:
                    time.sleep(_PAUSE)
                else:
                    yield f"s{next(turns) % self.intake.streams}"

        with ThreadPoolExecutor(len(viewers)) as threads:
            served = sum(threads.map(lambda each: sum(map(each.fetch, streams())), viewers))
        elapsed, spent = time.monotonic() - start, cpu_seconds(site.pid) - cpu_before
        received = viewers[0].chunks_received() - received
        return {
            "viewer_gigabits_per_second": served * _GIGABITS / elapsed,
            "ingest_gigabits_per_second": received * _GIGABITS / elapsed,
            "delivery_cpu_percent": 100 * spent / elapsed,
        }


class _Viewer:
    """One HTTPS connection, which it keeps open as a player does."""

    def __init__(self, site: Site) -> None:
        trust = ssl.create_default_context(cafile=site.ca)
        self._connection = http.client.HTTPSConnection(
            "127.0.0.1", site.port, context=trust, timeout=SECONDS_TO_DRAIN
        )
        self._video = chunk_of_video()

    def close(self) -> None:
        self._connection.close()

    def chunks_received(self) -> int:
        return int(json.load(self._get("/status"))["chunks_received"])

    def fetch(self, stream: str) -> bool:
        """Reads the playlist and its newest chunk. False if that was gone before it had it all."""
        newest = self._get(f"/live/{stream}.m3u8").read().split()[-1].decode()
        response = self._get(f"/live/{newest}")
        try:
            video = response.read()
        except http.client.IncompleteRead:
            self._connection.close()
            return False
        if response.status == http.HTTPStatus.NOT_FOUND:
            return False
        if video != self._video:
            raise RunFailed(f"a viewer got the wrong bytes for {newest}")
        return True

    def _get(self, path: str) -> http.client.HTTPResponse:
        self._connection.request("GET", path)
        return self._connection.getresponse()
