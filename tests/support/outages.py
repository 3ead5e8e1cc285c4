"""Brokers that go away and come back, and clients that can be cut off from one."""

import signal

import rbmq
from tests.support.brokers import Clients
from tests.support.children import pause, say
from tests.support.proxy import Gateway
from tests.support.waiting import until


def restart(mq, own, *clients, config=None):
    """Puts a new broker at the address of an `Embedded`, and waits until `clients` are back."""
    counts = [client.reconnects for client in clients]
    mq.broker.close()
    mq.broker = own(rbmq.Broker(mq.address, config=config or mq.config))
    for client, count in zip(clients, counts, strict=True):
        await_reconnect(client, count + 1)


def await_reconnect(client, count=1):
    until(lambda: client.reconnects >= count)


def await_outage(*clients):
    until(lambda: not any(client.connected for client in clients))


def serve_until_terminated(listen):
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with rbmq.Broker(listen) as broker:
        try:
            say(broker.address)
            pause()
        except KeyboardInterrupt:
            return


class Restartable(Clients):
    """A broker in a process of its own, which can be ended in either way and started again."""

    def __init__(self, listen, config, own, spawn):
        self._spawn = spawn
        super().__init__(listen, config, own)
        self.start()

    def start(self):
        self.process = self._spawn(serve_until_terminated, self.address, config=self.config)
        self.address = self.process.hear()

    def stop(self, how):
        if how == "kill":
            self.process.kill()
        else:
            self.process.signal(signal.SIGTERM)
            assert self.process.wait() == 0

    def restart(self, how):
        self.stop(how)
        self.start()

    def stats(self):
        with self.admin() as admin:
            return admin.stats()


class Remote(Clients):
    """For one client that reaches the broker through a `gateway`."""

    def __init__(self, mq, own):
        self.gateway = own(Gateway(mq.address))
        super().__init__(self.gateway.address, mq.config, own)
