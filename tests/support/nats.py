"""NATS's protocol by hand, and the servers that speak it."""

import json
import socket
import ssl
import subprocess
import tomllib
from typing import NamedTuple

from examples.local_cluster import free_ports
from tests.support.logs import Logged
from tests.support.proxy import endpoint
from tests.support.waiting import WAIT, until

OK, PING, PONG = "+OK", "PING", "PONG"
QUIET = {"verbose": False, "pedantic": False, "headers": True, "no_responders": True, "protocol": 1}


class Msg(NamedTuple):
    subject: str
    sid: str
    payload: bytes = b""
    reply: str = ""
    headers: bytes = b""


class Err(NamedTuple):
    text: str


def header_text(*lines, status=""):
    return "\r\n".join([f"NATS/1.0 {status}".strip(), *lines, "", ""]).encode()


def pub(subject, payload=b"", reply="", headers=b""):
    sizes = [len(headers)] * bool(headers) + [len(headers) + len(payload)]
    words = ["HPUB" if headers else "PUB", subject, *[reply] * bool(reply), *map(str, sizes)]
    return " ".join(words).encode() + b"\r\n" + headers + payload + b"\r\n"


def connect(**options):
    return f"CONNECT {json.dumps(QUIET | options)}\r\n".encode()


def trusting(config):
    """The TLS context for a broker with that config file, or None."""
    tls = tomllib.loads(config.read_text()).get("tls")
    return tls and ssl.create_default_context(cafile=tls["ca"])


class Talker:
    """A client that has read INFO, and has said nothing."""

    def __init__(self, address, tls=None):
        self.socket = socket.create_connection(endpoint(address), WAIT)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._stream = self.socket.makefile("rb")
        self.info = self.read()
        if tls:
            self._stream.close()
            self.socket = tls.wrap_socket(self.socket, server_hostname=endpoint(address)[0])
            self._stream = self.socket.makefile("rb")

    def close(self):
        self._stream.close()
        self.socket.close()

    def send(self, *parts):
        """Text is a line, and bytes go as they are."""
        lines = (f"{part}\r\n".encode() if isinstance(part, str) else part for part in parts)
        self.socket.sendall(b"".join(lines))
        return self

    def read(self):
        """A `Msg`, an `Err`, INFO's object, a word, or None at the end."""
        try:
            line = self._stream.readline()
        except (ConnectionResetError, ssl.SSLEOFError):
            return None
        if not line:
            return None
        assert line.endswith(b"\r\n"), line
        verb, _, rest = line[:-2].decode().partition(" ")
        if verb == "INFO":
            return json.loads(rest)
        if verb == "-ERR":
            return Err(rest.strip("'"))
        return self._message(verb, rest.split()) if verb in ("MSG", "HMSG") else verb

    def _message(self, verb, words):
        size = int(words.pop())
        headers_size = int(words.pop()) if verb == "HMSG" else 0
        body = self._stream.read(size + 2)
        assert body[size:] == b"\r\n"
        subject, sid, *reply = words
        return Msg(subject, sid, body[headers_size:size], *reply or [""], body[:headers_size])

    def until(self, last):
        """All that comes before `last`, apart from the server's PINGs. It ends with None if the
        connection has."""
        heard = []
        while (each := self.read()) != last:
            heard += [each] * (each != PING)
            if each is None:
                break
        return heard

    def sync(self, *parts):
        """Sends them, and returns all that has come by the time that they have taken effect."""
        return self.send(*parts, PING).until(PONG)

    def ask(self, subject, body=b"", headers=b""):
        """Makes a request of JetStream, and returns the answer's object."""
        payload = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send("SUB answer answer", "UNSUB answer 1", pub(subject, payload, "answer", headers))
        return json.loads(self.read().payload)


class NatsClients:
    """For a class with `nats_address`, `config` and `_own`."""

    def stranger(self):
        return self._own(Talker(self.nats_address, trusting(self.config)))

    def talker(self, *subscriptions, **options):
        """Its sids count from 1."""
        talker = self.stranger()
        lines = (f"SUB {each} {sid}" for sid, each in enumerate(subscriptions, 1))
        assert talker.sync(connect(**options), *lines) in ([], [OK] * (len(subscriptions) + 1))
        return talker


class WithNats(Logged, NatsClients):
    @property
    def nats_address(self):
        return self.broker.nats_address


class NatsServer:
    """The real one."""

    def __init__(self, folder, host):
        (port,) = free_ports(host)
        self.nats_address = f"{host}:{port}"
        command = ["nats-server", "-a", host, "-p", str(port), "-js", "-sd", folder]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        until(self._listens)

    def _listens(self):
        assert self._process.poll() is None
        with socket.socket() as probe:
            return not probe.connect_ex(endpoint(self.nats_address))

    def close(self):
        self._process.kill()
        self._process.wait()
