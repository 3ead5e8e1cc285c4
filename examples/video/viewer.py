"""ffmpeg as an outside viewer, which knows only HTTP and HLS.

ffmpeg applies `-ca_file` and `-tls_verify` to a playlist but not to its segments, which older
versions then accept from anyone and newer ones refuse. So it watches through a tunnel on loopback,
which verifies every connection.
"""

import asyncio
import contextlib
import json
import os
import re
import ssl
import subprocess
import urllib.parse
import urllib.request
from typing import Any, NamedTuple

from examples.video.producer import ffmpeg


class Viewing(NamedTuple):
    frames: int
    complaints: str


def status(server: str, ca: str) -> Any:
    https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ca))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), https)
    with opener.open(f"{server}status", timeout=30) as response:
        return json.load(response)


def watch(server: str, name: str, ca: str, timeout: float) -> Viewing:
    """Decodes a stream from its oldest chunk until it ends. Even a warning is a complaint."""
    return asyncio.run(_watch_through_tunnel(server, name, ca, timeout))


async def _watch_through_tunnel(server: str, name: str, ca: str, timeout: float) -> Viewing:
    target, trust = urllib.parse.urlsplit(server), ssl.create_default_context(cafile=ca)
    refusals: set[str] = set()

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(asyncio.CancelledError):
            try:
                far = await asyncio.open_connection(target.hostname, target.port, ssl=trust)
            except OSError as error:
                refusals.add(f"cannot connect to {server}: {error}")
            else:
                await asyncio.gather(_copy(reader, far[1]), _copy(far[0], writer))

    async with await asyncio.start_server(carry, "127.0.0.1", 0) as tunnel:
        url = f"http://127.0.0.1:{tunnel.sockets[0].getsockname()[1]}/live/{name}.m3u8"
        frames, complaints = await asyncio.to_thread(_decode, url, timeout)
    return Viewing(frames, "\n".join([*refusals, complaints]).strip())


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    # Closing passes a broken connection on, and ffmpeg complains of it.
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


def _decode(url: str, timeout: float) -> Viewing:
    command = [
        *ffmpeg(),
        *("-v", "warning", "-xerror", "-err_detect", "explode", "-progress", "pipe:1"),
        *("-live_start_index", "0", "-http_multiple", "0", "-i", url, "-f", "null", "-"),
    ]
    environment = {**os.environ, "no_proxy": "*"}
    try:
        run = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=timeout
        )
    except subprocess.TimeoutExpired:
        return Viewing(0, f"the stream did not end within {timeout:.0f} s")
    frames = re.findall(r"^frame=(\d+)", run.stdout, re.MULTILINE) or [0]
    failure = f"ffmpeg exited with {run.returncode}" if run.returncode else ""
    return Viewing(int(frames[-1]), (run.stderr + failure).strip())
