"""HLS from a shelf, and a page that plays it."""

import logging
from pathlib import Path

from aiohttp import web

from examples.video import wire
from examples.video.shelf import Overwritten, Shelf, Stream

_SHELF = web.AppKey("shelf", Shelf)
_PAGE = Path(__file__).with_name("player.html")
_PIECE = 256 << 10
_FRESH = {"Cache-Control": "no-store"}

_log = logging.getLogger("delivery")


def make_app(shelf: Shelf) -> web.Application:
    app = web.Application()
    app[_SHELF] = shelf
    app.add_routes(
        [
            web.get("/", _page),
            web.get("/status", _status),
            web.get("/live/{name}.m3u8", _playlist),
            web.get("/live/{name}/{chunk}.ts", _chunk, allow_head=False),
        ]
    )
    return app


def playlist_of(stream: Stream) -> str:
    # In this order: a stream that has ended has all its chunks.
    ended, chunks = stream.ended, stream.chunks
    to_the_middle = sum(chunk.seconds for chunk in chunks[: (len(chunks) - 1) // 2])
    longest = max(wire.CHUNK_SECONDS, *(round(chunk.seconds) for chunk in chunks))
    lines = [
        "#EXTM3U",
        "#EXT-X-VERSION:3",
        f"#EXT-X-TARGETDURATION:{longest}",
        f"#EXT-X-MEDIA-SEQUENCE:{chunks[0].number}",
        f"#EXT-X-START:TIME-OFFSET={to_the_middle:.3f}",
    ]
    for chunk in chunks:
        lines += [f"#EXTINF:{chunk.seconds:.3f},", f"{stream.name}/{stream.id}-{chunk.number}.ts"]
    return "\n".join([*lines, "#EXT-X-ENDLIST\n" if ended else ""])


def _stream(request: web.Request) -> Stream:
    stream = request.app[_SHELF].streams.get(request.match_info["name"])
    if stream is None or not stream.chunks:
        raise web.HTTPNotFound(text="no such stream is live")
    return stream


async def _page(request: web.Request) -> web.FileResponse:
    return web.FileResponse(_PAGE)


async def _status(request: web.Request) -> web.Response:
    shelf = request.app[_SHELF]
    status = {
        "streams": [
            {"name": stream.name, "id": stream.id, "ended": stream.ended}
            for stream in list(shelf.streams.values())
            if stream.chunks
        ],
        "chunks_received": shelf.chunks_received,
        "chunks_sent": shelf.chunks_sent,
        "overwritten": shelf.overwritten,
    }
    return web.json_response(status, headers=_FRESH)


async def _playlist(request: web.Request) -> web.Response:
    text = playlist_of(_stream(request))
    return web.Response(text=text, content_type="application/vnd.apple.mpegurl", headers=_FRESH)


async def _chunk(request: web.Request) -> web.StreamResponse:
    stream, shelf = _stream(request), request.app[_SHELF]
    kept = {f"{stream.id}-{chunk.number}": chunk for chunk in stream.chunks}
    if (chunk := kept.get(request.match_info["chunk"])) is None:
        raise web.HTTPNotFound(text="that chunk is gone, or yet to come")
    response = web.StreamResponse(headers={"Content-Type": "video/mp2t"})
    # With the length known, every client can tell a response that was cut short.
    response.content_length = chunk.size
    try:
        await response.prepare(request)
        for start in range(0, chunk.size, _PIECE):
            await response.write(chunk.read(start, _PIECE))
        shelf.chunks_sent += 1
    except Overwritten:
        shelf.overwritten += 1
        _log.warning(
            "%s was too slow for chunk %d of %s", request.remote, chunk.number, stream.name
        )
        if request.transport:
            request.transport.abort()
    except ConnectionError:
        pass  # The viewer has left.
    return response
