"""The service on a real broker, with its executors and its checkpoint played by this process."""

import os
import pickle
import uuid
from collections import defaultdict

import msgspec

from rbmq._connector import resolve_config
from spark_connector._exactly_once import MicroBatch
from spark_connector._options import ReadOptions
from spark_connector._publishers import Destination
from spark_connector._serving import slices
from spark_connector._serving.cuts import Cut, Cutter
from spark_connector._serving.executors import Core
from spark_connector._serving.service import Service
from spark_connector._serving.settings import Settings
from tests.support.logs import LogClients

LOGS = {"events": {}, "subs": {}, "out": {}}


class Folder(dict):
    names, read, write, delete = dict.keys, dict.get, dict.__setitem__, dict.pop


class Executors:
    """Like Spark's, a task goes to any worker of its executor, and now and then to another."""

    def __init__(self, scratch, dice, monkeypatch):
        self._scratch, self._dice, self._monkeypatch = scratch, dice, monkeypatch
        self.workers = {}
        self.strays = 0.0
        self.resize(2)

    def ids(self):
        return list(self.workers)

    def cores(self):
        return [Core(id, "host", number) for id in self.workers for number in range(2)]

    def resize(self, count):
        self.workers = dict(list(self.workers.items())[:count])
        while len(self.workers) < count:
            self.workers[uuid.uuid4().hex] = [{}, {}]

    def map(self, function, items, size):
        return list(map(function, items))

    def run(self, function, tasks):
        return [self._run(function, core.executor, task) for core, task in tasks]

    def _run(self, function, executor, task):
        if self._dice.random() < self.strays:
            executor = self._dice.choice(self.ids())
        (self._scratch / executor).mkdir(exist_ok=True)
        self._monkeypatch.setitem(os.environ, "SPARK_LOCAL_DIRS", str(self._scratch / executor))
        self._monkeypatch.setattr(slices, "_idle", self._dice.choice(self.workers[executor]))
        self._monkeypatch.setattr(slices, "_sweeper", "none, or it would outlive the test")
        return function(pickle.loads(pickle.dumps(task)))


class Query:
    """Does what Spark does with a checkpoint: notes a batch, runs it, and notes that it has."""

    def __init__(self, mq: LogClients, executors, *, by_content=True, scale=None):
        config = resolve_config(mq.config)
        logs = [ReadOptions(mq.address, config, None, log, [">"]) for log in ("events", "subs")]
        destination = Destination(mq.address, config, None)
        self._settings = Settings(*logs, destination, "out", by_content, scale)
        self._id, self.executors, self.folders = str(uuid.uuid4()), executors, defaultdict(Folder)
        self._cuts, self._done = [], 0
        self._cutter = None
        self.restart()

    def restart(self):
        self.close()
        self._run = str(uuid.uuid4())
        self.service = Service(self._settings, self.executors, self.folders.__getitem__)
        self._cutter = Cutter(self._settings.events, self._settings.subscriptions)

    def close(self):
        if self._cutter and self._cutter._client:
            self._cutter._client.close()

    def step(self, *, is_noted=True):
        """Returns whether there was a batch."""
        if self._done == len(self._cuts):
            start = self._cuts[-1] if self._cuts else self._cutter.initialOffset()
            if (end := self._cutter.read(start)[1]) == start:
                return False
            self._cuts.append(msgspec.json.decode(msgspec.json.encode(end)))
        self.service.serve(MicroBatch(self._id, self._run, self._done), Cut.read(self._cuts[-1]))
        self._done += is_noted
        return True

    def catch_up(self):
        while self.step():
            pass


def everything(mq, log):
    with mq.reader(log=log, end="latest") as reader:
        return list(reader)


def matches_by_id(mq):
    found = defaultdict(list)
    for message in everything(mq, "out"):
        found[message.topic.removeprefix("out.")].append(message.data)
    return found
