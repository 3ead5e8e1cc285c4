"""ffmpeg as an outside viewer, which knows only HTTPS and HLS."""

import json
import os
import re
import ssl
import subprocess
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
    command = [
        *ffmpeg(),
        *("-v", "warning", "-xerror", "-err_detect", "explode", "-progress", "pipe:1"),
        *("-tls_verify", "1", "-ca_file", ca, "-live_start_index", "0", "-http_multiple", "0"),
        *("-i", f"{server}live/{name}.m3u8", "-f", "null", "-"),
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
