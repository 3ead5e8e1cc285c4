"""TCP proxies that misbehave on request."""

import contextlib
import queue
import select
import socket
import threading
import time

from tests.support.waiting import WAIT, background


def endpoint(address):
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def address_of(server):
    host, port = server.getsockname()
    return f"{host}:{port}"


class Proxy:
    def __init__(self, target, piece=65536, meddle=bytes):
        """Forwards to `target`, at most `piece` bytes at a time, and answers through `meddle`."""
        self._target = endpoint(target)
        self._piece = piece
        self._meddle = meddle
        self._server = socket.create_server((self._target[0], 0))
        self._silent = threading.Event()
        self._closing = threading.Event()
        self._budget = float("inf")
        self.address = address_of(self._server)
        self._done = background(self._run)

    def go_silent(self):
        """Passes nothing more and keeps both sockets open, like a pulled cable."""
        self._silent.set()

    def cut_after(self, size):
        """Closes both sockets once the client has sent `size` more bytes."""
        self._budget = size

    def close(self):
        self._closing.set()
        self._done.result(WAIT)

    def _readable(self, *sockets):
        while not self._closing.is_set():
            if ready := select.select(sockets, [], [], 0.05)[0]:
                return ready
        return []

    def _run(self):
        with self._server, contextlib.suppress(ConnectionError):
            if self._readable(self._server):
                client, _ = self._server.accept()
                with client, socket.create_connection(self._target, WAIT) as server:
                    self._forward(client, server)

    def _forward(self, client, server):
        other = {client: server, server: client}
        for end in other:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while other and self._budget and (ready := self._readable(*other)):
            if self._silent.is_set():
                self._closing.wait()
                return
            source = ready[0]
            data = source.recv(min(self._piece, self._budget))
            if not data:
                with contextlib.suppress(OSError):
                    other.pop(source).shutdown(socket.SHUT_WR)
                continue
            other[source].sendall(data if source is client else self._meddle(data))
            if source is client:
                self._budget -= len(data)


class Gateway:
    """A proxy for a client that reconnects. A mishap befalls the connection of the moment alone."""

    def __init__(self, target, port=0, delay=0):
        """It holds all that passes for `delay` seconds."""
        self._target, self._delay = endpoint(target), delay
        self._server = socket.create_server((self._target[0], port))
        self._passage, self._passages = None, []
        self.address = address_of(self._server)
        self.is_open = True
        """While it is false, each new connection is hung up on."""
        self.dialled_at = []
        self._done = background(self._run)

    def cut(self):
        self._passage.cut()

    def cut_after(self, size, sender="client"):
        """Cuts once the "client" or the "server" has sent `size` more bytes."""
        self._passage.budgets[sender] = size

    def go_silent(self, senders=("client", "server")):
        """Swallows all that they send from now on, even a hang-up."""
        self._passage.unheard = senders

    def silence_all(self):
        """As `go_silent`, for every connection that it has now."""
        for passage in self._passages:
            passage.unheard = "client", "server"

    def go_down(self):
        """Cuts every connection, and lets nobody in until `is_open` is set."""
        self.is_open = False
        for passage in self._passages:
            passage.cut()

    def close(self):
        if not self._done.done():
            self._server.shutdown(socket.SHUT_RDWR)
        self._done.result(WAIT)

    def _dial(self):
        with contextlib.suppress(ConnectionError):
            return self.is_open and socket.create_connection(self._target)

    def _run(self):
        with self._server, contextlib.suppress(OSError):
            while True:
                client, _ = self._server.accept()
                self.dialled_at.append(time.monotonic())
                if not (server := self._dial()):
                    client.close()
                    continue
                self._passage = _Passage(client, server, self._delay)
                running = [each for each in self._passages if not each.done.done()]
                self._passages = [*running, self._passage]
                self._passage.start()
        for passage in self._passages:
            passage.cut()
            passage.done.result(WAIT)


def _pieces(source, size=65536):
    return iter(lambda: source.recv(size), b"")


class _Passage:
    def __init__(self, client, server, delay):
        self._delay, self._fillings = delay, []
        self._ends = {"client": client, "server": server}
        self.budgets = dict.fromkeys(self._ends, float("inf"))
        self.unheard = ()
        # Or a cut could befall another socket, which has taken over the number of a closed end.
        self._numbers_held = threading.Lock()

    def start(self):
        self.done = background(self._run)

    def cut(self):
        for end in self._ends.values():
            with self._numbers_held, contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _run(self):
        client, server = self._ends["client"], self._ends["server"]
        answering = background(self._pump, "server", server, client)
        self._pump("client", client, server)
        answering.result()
        for filling in self._fillings:
            self.cut()
            filling.result()
        with self._numbers_held:
            client.close()
            server.close()

    def _delayed(self, source):
        line = queue.SimpleQueue()

        def fill():
            with contextlib.suppress(OSError):
                for data in _pieces(source, 1 << 20):
                    line.put((time.monotonic() + self._delay, data))
            line.put(None)

        self._fillings.append(background(fill))
        for due, data in iter(line.get, None):
            time.sleep(max(0, due - time.monotonic()))
            yield data

    def _pump(self, sender, source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for data in self._delayed(source) if self._delay else _pieces(source):
                if sender not in self.unheard:
                    sink.sendall(data := data[: min(len(data), self.budgets[sender])])
                    self.budgets[sender] -= len(data)
                if self.budgets[sender] <= 0:
                    self.cut()
                    return
        if sender not in self.unheard:
            self.cut()
