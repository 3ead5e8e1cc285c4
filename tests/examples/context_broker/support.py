"""A context broker in a process of its own, a client of it, and a receiver of webhooks."""

import contextlib
import http.client
import http.server
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

from tests.support.waiting import WAIT, Calls

ROOT = Path(__file__).parents[3]


class Server:
    def __init__(self, *arguments, env=None):
        self.command = [sys.executable, "-m", "examples.context_broker.server"]
        self.command += ["--listen=127.0.0.1:0", *arguments]
        self._env = os.environ | (env or {})
        self.start()

    def start(self):
        self.process = subprocess.Popen(
            self.command, cwd=ROOT, env=self._env, stdout=subprocess.PIPE, text=True
        )
        with self.process.stdout as output:
            line = output.readline()
        assert line.startswith("NGSI v2 at "), f"the server ended with {self.process.wait(WAIT)}"
        self.url = line.split()[-1]

    def close(self):
        self.process.kill()
        self.process.wait(WAIT)

    def kill_and_restart(self):
        self.close()
        self.start()


class Response(NamedTuple):
    status: int
    headers: Any
    json: Any

    @property
    def error(self):
        assert self.json["description"]
        return self.status, self.json["error"]


class Client:
    def __init__(self, server, service="", path=None):
        self.server, self.service = server, service
        self._headers = {"Fiware-Service": service} | ({"Fiware-ServicePath": path} if path else {})

    def at(self, path):
        return Client(self.server, self.service, path)

    def request(self, method, path, body=None, headers=None, **query):
        if body is not None:
            headers = {"Content-Type": "application/json"} | (headers or {})
            body = json.dumps(body).encode() if isinstance(body, dict | list) else body
        place = self.server.url.removeprefix("http://")
        with contextlib.closing(http.client.HTTPConnection(place, timeout=WAIT)) as connection:
            target = f"{path}?{urlencode(query)}" if query else path
            connection.request(method, target, body, self._headers | (headers or {}))
            response = connection.getresponse()
            return Response(
                response.status, response.headers, json.loads(response.read() or "null")
            )

    def ok(self, method, path, body=None, **query):
        response = self.request(method, path, body, **query)
        assert response.status < 300, response.json
        return response

    def get(self, path, **query):
        return self.ok("GET", path, **query).json

    def ids(self, **query):
        return [each["id"] for each in self.get("/v2/entities", **query)]

    def put(self, entity_id, **values):
        """Creates or updates an entity. A tuple stands for a type and a value."""
        entity = {"id": entity_id, "type": values.pop("type", "Thing")}
        for name, x in values.items():
            entity[name] = {"type": x[0], "value": x[1]} if isinstance(x, tuple) else {"value": x}
        self.ok("POST", "/v2/entities", entity, options="upsert")

    def subscribe(self, url, **options):
        return self.ok("POST", "/v2/subscriptions", terms(url, **options)).headers["Location"]


def terms(url, entities=({"idPattern": ".*"},), condition=None, notification=None, **others):
    subject = {"entities": entities} | ({"condition": condition} if condition else {})
    notification = {"http": {"url": url}, "attrsFormat": "keyValues"} | (notification or {})
    return {"subject": subject, "notification": notification} | others


class Receiver(http.server.ThreadingHTTPServer):
    """Answers with `status`, once `awake` is set. Only what it answers with 204 is `accepted`."""

    request_queue_size = 1024

    def __init__(self, status=204):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.status, self.location = status, None
        self.awake = threading.Event()
        self.awake.set()
        self.asked, self.accepted = Calls(), Calls()
        self.place = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.place}/notify"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def take(self, count, attribute=None):
        """The entities of the next notifications, or one attribute of each."""
        entities = [body["data"][0] for _, body in self.accepted.take(count)]
        return [each[attribute] for each in entities] if attribute else entities

    def take_until(self, attribute, last):
        return list(iter(lambda: self.take(1, attribute)[0], last))

    def close(self):
        self.awake.set()
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        size, status = int(self.headers.get("Content-Length", 0)), self.server.status
        if len(body := self.rfile.read(size)) < size:
            return  # The context broker was killed.
        heard = self.headers, json.loads(body or "null")
        self.server.asked(heard)
        self.server.awake.wait()
        if status == 204:
            self.server.accepted(heard)
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            if self.server.location:
                self.send_header("Location", self.server.location)
            self.end_headers()

    do_GET = do_POST

    def log_message(self, *arguments):
        pass
