"""A delivery server: takes every stream from the dissemination host, and serves it as HLS."""

import contextlib
import logging
import socket
import ssl

import uvloop
from aiohttp import web

from examples.launch import exit_after, load_config, parser_for
from examples.video import endpoints
from examples.video.feed import Feed
from examples.video.shelf import Shelf
from examples.video.web import make_app


def serve(shelf: Shelf, listening: socket.socket, tls: ssl.SSLContext) -> None:
    """Until SIGINT or SIGTERM."""
    web.run_app(
        make_app(shelf),
        sock=listening,
        ssl_context=tls,
        shutdown_timeout=1,
        print=None,
        access_log=None,
        loop=uvloop.new_event_loop(),
    )


def main() -> bool:
    parser = parser_for("examples.video.delivery", __doc__)
    parser.add_argument("host", metavar="HOST:PORT", help="the dissemination host")
    endpoints.add_server_options(parser, "--https", "for viewers")
    options = parser.parse_args()
    logging.basicConfig(format="%(name)s: %(message)s")
    shelf, tls = Shelf(), endpoints.server_context(options)
    with (
        contextlib.closing(Feed(shelf, options.host, load_config(options.config))),
        socket.create_server(options.https) as listening,
    ):
        print(f"viewers https://{options.https[0]}:{listening.getsockname()[1]}/", flush=True)
        serve(shelf, listening, tls)
    return True


if __name__ == "__main__":
    exit_after(main)
