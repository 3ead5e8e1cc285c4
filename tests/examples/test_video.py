"""Live video: from a producer's socket to a viewer's, and the demo."""

import argparse
import asyncio
import contextlib
import http.client
import random
import re
import socket
import ssl
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from aiohttp import web

from examples.certificates import make_certificates
from examples.video import endpoints, feed, producer, viewer, wire
from examples.video.disseminator import Disseminator
from examples.video.host import Ingest
from examples.video.shelf import Shelf, Stream
from examples.video.web import make_app
from rocketbufs import Config
from tests.support.constants import set_constants
from tests.support.waiting import WAIT, until

ROOT = Path(__file__).parents[2]


def video(number, size=5000):
    return random.Random(number).randbytes(size)


class Site:
    """A host and a delivery server in this process."""

    def __init__(self, stack, listen, config, tls):
        self.stack, self.config, self.ca = stack, Config.load(config), tls["ca"]
        self.tls = endpoints.server_context(argparse.Namespace(**tls))
        self.start_host(listen)
        self.shelf = self.new_shelf()
        self._serve()

    def start_host(self, listen):
        self.running = self.stack.enter_context(contextlib.ExitStack())
        self.host = self.running.enter_context(Disseminator(listen, self.config))
        self.ingest = self.running.enter_context(Ingest(("127.0.0.1", 0), self.tls, self.host))
        threading.Thread(target=self.ingest.serve_forever, args=[0.01]).start()
        self.running.callback(self.ingest.shutdown)

    def new_shelf(self):
        self.stack.callback(feed.Feed(shelf := Shelf(), self.host.address, self.config).close)
        return shelf

    def _serve(self):
        loop, runner = (
            asyncio.new_event_loop(),
            web.AppRunner(make_app(self.shelf), shutdown_timeout=1),
        )
        listening = socket.create_server(("127.0.0.1", 0))
        listening.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
        self.port = listening.getsockname()[1]
        self.url = f"https://127.0.0.1:{self.port}/"
        loop.run_until_complete(runner.setup())
        loop.run_until_complete(web.SockSite(runner, listening, ssl_context=self.tls).start())
        (thread := threading.Thread(target=loop.run_forever)).start()
        self.stack.callback(loop.close)
        self.stack.callback(thread.join)
        self.stack.callback(loop.call_soon_threadsafe, loop.stop)
        self.stack.callback(
            lambda: asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        )

    def dial(self, name, max_chunk=5000):
        stream = producer.start_stream(self.ingest.server_address, self.ca, name, max_chunk)
        return self.stack.enter_context(stream)

    def start(self, name, max_chunk=5000):
        """A producer's connection, once the delivery server has subscribed."""
        before = self.shelf.streams.get(name)
        connection = self.dial(name, max_chunk)
        until(lambda: self.shelf.streams.get(name) is not before)
        self.host.out.wait_for_subscribers(self.shelf.streams[name].id, timeout=WAIT)
        return connection

    def send(self, connection, chunks):
        for chunk in chunks:
            wanted = self.shelf.chunks_received + 1
            producer.send(connection, [chunk if isinstance(chunk, tuple) else (chunk, 2000)])
            until(lambda wanted=wanted: self.shelf.chunks_received >= wanted)

    def request(self, path):
        context = ssl.create_default_context(cafile=self.ca)
        client = http.client.HTTPSConnection("127.0.0.1", self.port, context=context, timeout=WAIT)
        self.stack.callback(client.close)
        client.request("GET", path)
        return self.stack.enter_context(client.getresponse())

    def playlist(self, name):
        return self.request(f"/live/{name}.m3u8").read().decode().splitlines()

    def chunks(self, name):
        return [f"/live/{line}" for line in self.playlist(name) if not line.startswith("#")]


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("video"))


@pytest.fixture
def site(listen, config, tls):
    with contextlib.ExitStack() as stack:
        yield Site(stack, listen, config, tls)


@pytest.mark.every_transport
def test_a_server_keeps_the_last_five_chunks_and_starts_viewers_in_the_middle(site):
    site.send(site.start("news"), map(video, range(23)))
    assert [site.request(path).read() for path in site.chunks("news")] == [
        *map(video, range(18, 23))
    ]
    playlist = site.playlist("news")
    assert {"#EXT-X-MEDIA-SEQUENCE:18", "#EXT-X-START:TIME-OFFSET=4.000"} <= set(playlist)
    assert "#EXT-X-ENDLIST" not in playlist
    assert site.request(site.chunks("news")[0].replace("-18.", "-17.")).status == 404
    assert site.request("/live/other.m3u8").status == 404
    assert b"<video" in site.request("/").read()


def test_streams_start_and_end_while_others_go_on(site):
    one, other = site.start("one"), site.start("other")
    site.send(one, [video(1)])
    site.send(other, [video(2)])
    one.close()
    until(lambda: "#EXT-X-ENDLIST" in site.playlist("one"))
    (old,) = site.chunks("one")
    assert site.request(old).read() == video(1)
    site.send(other, [video(3)])
    assert [site.request(path).read() for path in site.chunks("other")] == [video(2), video(3)]

    site.send(site.start("one"), [video(4)])
    assert [site.request(path).read() for path in site.chunks("one")] == [video(4)]
    assert site.request(old).status == 404


def test_a_stream_that_has_ended_is_forgotten(site, monkeypatch):
    set_constants(monkeypatch, {"examples.video.feed.LINGER_SECONDS": 0.01})
    staying = site.start("staying")
    for number in range(20):
        site.dial(f"brief{number}").close()
    site.start("last").close()
    until(lambda: list(site.shelf.streams) == ["staying"])
    site.send(staying, [video(1)])


def test_a_server_that_starts_later_gets_the_streams_that_are_live(site):
    connection, late = site.start("news"), site.new_shelf()
    site.host.out.wait_for_subscribers(site.shelf.streams["news"].id, 2, timeout=WAIT)
    site.send(connection, [video(1)])
    (chunk,) = until(lambda: late.streams["news"].chunks)
    assert chunk.read(0, chunk.size) == video(1)


def test_a_server_outlives_its_host(site):
    site.send(site.start("news"), [video(1)])
    site.running.close()
    until(lambda: "#EXT-X-ENDLIST" in site.playlist("news"))
    site.start_host(site.host.address)
    site.send(site.start("news"), [video(2)])
    assert [site.request(path).read() for path in site.chunks("news")] == [video(2)]


@pytest.mark.every_transport
def test_a_chunk_that_is_overwritten_while_being_sent_is_cut_short_and_counted(site):
    size = 4 << 20
    connection = site.start("news", size)
    site.send(connection, [video(0, size)])
    slow = site.request(site.chunks("news")[0])
    start = slow.read(1000)
    # Enough to put other bytes in its very place.
    site.send(connection, [bytes(size)] * (2 * wire.KEPT_CHUNKS + 1))
    with pytest.raises(http.client.IncompleteRead) as caught:
        slow.read()
    assert video(0, size).startswith(start + caught.value.partial)
    status = viewer.status(site.url, site.ca)
    assert (status["overwritten"], status["chunks_sent"]) == (1, 0)
    assert site.request(site.chunks("news")[-1]).read() == bytes(size)


def test_a_playlist_starts_afresh_after_a_missing_chunk():
    class Held(bytes):
        intact = True

    stream = Stream("news", 1)
    for number in (0, 1, 3, 4):
        stream.add(Held(wire.CHUNK.pack(number, 2000)))
    assert [chunk.number for chunk in stream.chunks] == [3, 4]


@pytest.mark.parametrize(
    ("name", "max_chunk", "cause"),
    [
        ("taken", 5000, "live already"),
        ("../<b>\n", 5000, "ASCII letters"),
        ("", 5000, "ASCII letters"),
        ("huge", wire.MAX_CHUNK + 1, "the limit is"),
    ],
)
def test_a_producer_is_told_why_it_is_refused(site, name, max_chunk, cause):
    taken = site.start("taken")
    with pytest.raises(ConnectionRefusedError, match=cause):
        site.dial(name, max_chunk)
    site.send(taken, [video(1)])


@pytest.mark.parametrize(("size", "sent"), [(5000, 0), (5000, 100), (5001, 5001), (0, 0)])
def test_a_chunk_that_is_unfinished_or_of_a_wrong_size_ends_its_stream(site, size, sent):
    connection = site.start("news")
    site.send(connection, [video(1)])
    connection.sendall(wire.UPLOAD.pack(size, 2000) + bytes(sent))
    connection.close()
    until(lambda: "#EXT-X-ENDLIST" in site.playlist("news"))
    assert [site.request(path).read() for path in site.chunks("news")] == [video(1)]


@pytest.mark.slow
@pytest.mark.tcp_only
def test_the_outside_viewer_tells_sound_video_from_damaged(site):
    first, (last, ms) = producer.encode(None, 3)
    for name, chunk in (("sound", last), ("damaged", last[: 188 * 200] + last[188 * 203 :])):
        with site.start(name, producer.MAX_CHUNK) as connection:
            site.send(connection, [first, (chunk, ms)])
    assert viewer.watch(site.url, "sound", site.ca, WAIT) == (75, "")
    assert "corrupt" in viewer.watch(site.url, "damaged", site.ca, WAIT).complaints


@pytest.mark.slow
@pytest.mark.tcp_only
def test_the_outside_viewer_verifies_the_server_of_the_segments_too(site, tmp_path):
    with site.start("news", producer.MAX_CHUNK) as connection:
        site.send(connection, list(producer.encode(None, 1)))
    (folder := tmp_path / "impostor").mkdir()
    impostor = endpoints.server_context(argparse.Namespace(**make_certificates(folder)))
    contexts = iter([site.tls])  # for the playlist
    site.tls.sni_callback = lambda peer, *_: setattr(peer, "context", next(contexts, impostor))
    viewing = viewer.watch(site.url, "news", site.ca, WAIT)
    assert viewing.frames == 0
    assert "segment" in viewing.complaints
    assert "certificate verify failed" in viewing.complaints


def demo(*arguments):
    command = [sys.executable, "-m", "examples.video", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


@pytest.mark.slow
def test_the_demo_plays_a_users_file_and_the_test_picture(config, tmp_path):
    file = tmp_path / "-my film: 100%d é.avi"
    source = ["-f", "lavfi", "-i", "testsrc=size=321x181:rate=30:duration=1.5"]
    subprocess.run([*producer.ffmpeg(), "-v", "error", *source, f"file:{file}"], check=True)
    run = demo("--config", config, "--seconds", "6", "--file", file)
    assert run.returncode == 0, run.stdout + run.stderr
    assert re.search(r"watch at https://127\.0\.0\.1:\d+/", run.stdout)
    assert re.findall(r"decoded (\d+) of the \1 frames of (\w+)", run.stdout) == [
        ("150", "main"),
        ("75", "guest"),
    ]
    assert "Traceback" not in run.stderr


@pytest.mark.slow
def test_the_demo_names_a_file_that_is_no_video(tmp_path):
    (file := tmp_path / "notes.mp4").write_text("not a video")
    run = demo("--file", file)
    assert run.returncode == 1
    assert f"ffmpeg cannot encode {file}" in run.stderr
    assert "Traceback" not in run.stderr
