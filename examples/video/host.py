"""The dissemination host: takes streams from producers over TLS, and passes them on."""

import contextlib
import itertools
import logging
import socket
import socketserver
import ssl
from typing import Any

import rocketbufs as rb
from examples.launch import exit_after, load_config, own_address, parser_for
from examples.video import endpoints, wire
from examples.video.disseminator import Disseminator, Refused

_SECONDS_OF_SILENCE = 30

_log = logging.getLogger("host")


class Ingest(socketserver.ThreadingTCPServer):
    """A thread for each producer, which decrypts each chunk straight into its output segment."""

    daemon_threads = allow_reuse_address = True
    request_queue_size = 128

    def __init__(self, place: tuple[str, int], tls: ssl.SSLContext, host: Disseminator) -> None:
        super().__init__(place, socketserver.BaseRequestHandler)
        self._tls, self._host = tls, host

    def finish_request(self, request: Any, client_address: Any) -> None:
        request.settimeout(_SECONDS_OF_SILENCE)
        try:
            with self._tls.wrap_socket(request, server_side=True) as producer:
                self._greet(producer)
        except (OSError, Refused, rb.Error) as error:
            _log.warning("the producer at %s: %s", client_address[0], error)

    def _greet(self, producer: socket.socket) -> None:
        if not wire.read_into(producer, hello := memoryview(bytearray(wire.HELLO.size))):
            return
        max_chunk, name = wire.HELLO.unpack(hello)
        try:
            self._take(producer, name.rstrip(b"\0").decode(errors="replace"), max_chunk)
        except Refused as error:
            producer.sendall(wire.ANSWER.pack(str(error).encode()))
            raise

    def _take(self, producer: socket.socket, name: str, max_chunk: int) -> None:
        header = memoryview(bytearray(wire.UPLOAD.size))
        with self._host.stream(name, max_chunk) as stream:
            producer.sendall(wire.ANSWER.pack(b""))
            _log.info("%s starts", name)
            for number in itertools.count():
                if not wire.read_into(producer, header):
                    break
                with self._host.chunk(stream, number, *wire.UPLOAD.unpack(header)) as room:
                    if not wire.read_into(producer, room):
                        raise ConnectionError("the connection ended before a chunk")
        _log.info("%s ends after %d chunks", name, number)


def main() -> bool:
    parser = parser_for("examples.video.host", __doc__)
    endpoints.add_server_options(parser, "--ingest", "for producers")
    parser.add_argument("--listen", metavar="HOST:PORT", help="for delivery servers")
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(name)s: %(message)s")
    config, tls = load_config(options.config), endpoints.server_context(options)
    with (
        Disseminator(options.listen or own_address(config), config) as host,
        Ingest(options.ingest, tls, host) as ingest,
    ):
        print(f"producers {options.ingest[0]}:{ingest.server_address[1]}")
        print(f"delivery {host.address}", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            ingest.serve_forever()
    return True


if __name__ == "__main__":
    exit_after(main)
