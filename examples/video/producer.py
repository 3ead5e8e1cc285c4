"""A producer: encodes a file or a test picture in real time, and sends it in chunks over TLS."""

import argparse
import contextlib
import csv
import shutil
import socket
import ssl
import subprocess
import tempfile
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

from examples.launch import exit_after, positive
from examples.video import endpoints, wire

FRAME_RATE = 25
# Twice the usual chunk, which at 2 Mbit/s is 500 kB.
MAX_CHUNK = 1 << 20
_TEST_SOURCE = "-re -f lavfi -i testsrc2=size=640x360:rate=25 -f lavfi -i sine=220:beep_factor=2"
_FIT = (
    "scale='min(1280,iw)':'min(720,ih)':force_original_aspect_ratio=decrease:force_divisible_by=2"
)
# The chunks are cuts of one transport stream. ffmpeg names each before it closes the file, so
# without flush_packets its end would be missing.
_ENCODING = f"""
    -vf fps={FRAME_RATE}:start_time=0,{_FIT} -pix_fmt yuv420p -c:v libx264 -preset ultrafast
    -tune zerolatency -g {wire.CHUNK_SECONDS * FRAME_RATE} -sc_threshold 0
    -b:v 1800k -maxrate 1800k -bufsize 1800k -c:a aac -b:a 96k -ac 2 -ar 48000 -sn -dn
    -f segment -segment_time {wire.CHUNK_SECONDS} -segment_time_delta 0.1
    -individual_header_trailer 0 -segment_format_options flush_packets=1
    -segment_list pipe:1 -segment_list_type csv %d.ts
"""


def ffmpeg() -> list[str]:
    if not (program := shutil.which("ffmpeg")):
        raise OSError("ffmpeg is not installed; run `sudo apt-get install ffmpeg`")
    return [program, "-nostdin", "-hide_banner"]


def encode(file: Path | None, seconds: int | None) -> Generator[tuple[bytes, int], None, None]:
    """Each chunk as it is finished, with its milliseconds. A file repeats to fill `seconds`."""
    source = _TEST_SOURCE.split()
    if file:
        looping = ["-stream_loop", "-1"] if seconds else []
        source = [
            "-re",
            *looping,
            "-i",
            f"file:{file.resolve()}",
            "-map",
            "0:V:0",
            "-map",
            "0:a:0?",
        ]
    length = ["-t", str(seconds)] if seconds else []
    command = [*ffmpeg(), "-v", "error", *source, *length, *_ENCODING.split()]
    with (
        tempfile.TemporaryDirectory(prefix="rbmq-video-") as folder,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as encoder,
    ):
        try:
            for name, start, end in csv.reader(encoder.stdout or ()):
                video = Path(folder, name).read_bytes()
                Path(folder, name).unlink()
                yield video, round(1000 * (float(end) - float(start)))
            if encoder.wait():
                raise ChildProcessError(f"ffmpeg cannot encode {file or 'its test source'}")
        finally:
            encoder.kill()


@contextlib.contextmanager
def start_stream(
    host: tuple[str, int], ca: str | None, name: str, max_chunk: int = MAX_CHUNK
) -> Iterator[socket.socket]:
    context = ssl.create_default_context(cafile=ca)
    with (
        socket.create_connection(host, timeout=30) as plain,
        context.wrap_socket(plain, server_hostname=host[0]) as connection,
    ):
        connection.sendall(wire.HELLO.pack(max_chunk, name.encode()))
        if not wire.read_into(connection, memoryview(answer := bytearray(wire.ANSWER.size))):
            raise ConnectionError("the host closed the connection")
        if refusal := answer.rstrip(b"\0").decode(errors="replace"):
            raise ConnectionRefusedError(f"the host refuses: {refusal!r}")
        yield connection


def send(connection: socket.socket, chunks: Iterable[tuple[bytes, int]]) -> None:
    for video, ms in chunks:
        connection.sendall(wire.UPLOAD.pack(len(video), ms) + video)


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m examples.video.producer", description=__doc__)
    parser.add_argument("host", type=endpoints.place, metavar="HOST:PORT")
    parser.add_argument("name", help="the stream's: letters, digits, _ and -")
    parser.add_argument("--file", type=Path, help="any video that ffmpeg reads")
    parser.add_argument("--seconds", type=positive, help="stop after this long")
    parser.add_argument("--ca", metavar="FILE", help="whom to trust, in place of the system's")
    options = parser.parse_args()
    if not wire.NAME.fullmatch(options.name):
        parser.error("a stream's name is 1 to 64 ASCII letters, digits, _ and -")
    with (
        start_stream(options.host, options.ca, options.name) as connection,
        contextlib.closing(encode(options.file, options.seconds)) as chunks,
    ):
        send(connection, chunks)
    return True


if __name__ == "__main__":
    exit_after(main)
