"""Run a host, two delivery servers and two producers, and have ffmpeg watch each stream."""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from examples.certificates import make_certificates
from examples.launch import exit_after, load_config, parser_for, positive
from examples.video import viewer
from examples.video.producer import FRAME_RATE, ffmpeg

_SECONDS_TO_SPARE = 60
# Where a file starts over, its sound and its picture can differ in length by a few frames.
_FRAMES_TO_SPARE = FRAME_RATE // 2


@contextlib.contextmanager
def program(name: str, *arguments: str) -> Iterator[subprocess.Popen[str]]:
    command = [sys.executable, "-m", f"examples.video.{name}", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def flags(**values: object) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items() if value]


def address_from(process: subprocess.Popen[str]) -> str:
    if not (line := process.stdout and process.stdout.readline()):
        raise ChildProcessError("a server did not start")
    return line.split()[-1]


def wait_for(stream: str, server: str, ca: str, producer: subprocess.Popen[str]) -> None:
    deadline = time.monotonic() + _SECONDS_TO_SPARE
    while stream not in [each["name"] for each in viewer.status(server, ca)["streams"]]:
        if producer.poll() or time.monotonic() > deadline:
            raise ChildProcessError(f"the stream {stream} did not start")
        time.sleep(0.1)


def judge(name: str, seconds: int, viewing: viewer.Viewing) -> bool:
    print(f"ffmpeg decoded {viewing.frames} of the {seconds * FRAME_RATE} frames of {name}.")
    if viewing.complaints:
        print(viewing.complaints)
    return not viewing.complaints and viewing.frames >= seconds * FRAME_RATE - _FRAMES_TO_SPARE


def run(config: str | None, file: Path | None, seconds: int) -> bool:
    # Entered first, so that the servers are gone by the time that it waits for the viewers.
    with ThreadPoolExecutor() as viewers, contextlib.ExitStack() as stack:
        tls = make_certificates(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        shared = flags(cert=tls["cert"], key=tls["key"], config=config)
        host = stack.enter_context(program("host", *shared))
        ingest, feed = address_from(host), address_from(host)
        deliveries = [stack.enter_context(program("delivery", feed, *shared)) for _ in range(2)]
        servers = [address_from(delivery) for delivery in deliveries]
        print(f"For {seconds} s, watch at {servers[0]} or {servers[1]}")
        print("The certificate is made for this run, so a browser warns of it.", flush=True)

        # The guest starts once the main stream is live, and ends before it.
        streams = [("main", seconds, file), ("guest", max(1, seconds // 2), None)]
        viewings, producers = [], []
        for (name, length, source), server in zip(streams, servers, strict=True):
            options = flags(ca=tls["ca"], seconds=length, file=source)
            producers.append(stack.enter_context(program("producer", ingest, name, *options)))
            wait_for(name, server, tls["ca"], producers[-1])
            limit = 2 * length + _SECONDS_TO_SPARE
            viewings.append(viewers.submit(viewer.watch, server, name, tls["ca"], limit))
        verdicts = [
            judge(name, length, viewing.result())
            for (name, length, _), viewing in zip(streams, viewings, strict=True)
        ]
        for server in servers:
            print(
                "{0}: {chunks_received} chunks received, {chunks_sent} sent, {overwritten} "
                "overwritten while being sent.".format(server, **viewer.status(server, tls["ca"]))
            )
        passed = all(verdicts) and not any(producer.wait() for producer in producers)
    print("Both streams were decoded without error." if passed else "FAILED")
    return passed


def main() -> bool:
    parser = parser_for("examples.video", __doc__)
    parser.add_argument("--file", type=Path, help="a video, in place of ffmpeg's test picture")
    parser.add_argument("--seconds", type=positive, default=30, help="how long it runs (30)")
    options = parser.parse_args()
    if options.file and not options.file.is_file():
        parser.error(f"--file: there is no file {options.file}")
    load_config(options.config)
    ffmpeg()
    return run(options.config, options.file, options.seconds)


if __name__ == "__main__":
    exit_after(main)
