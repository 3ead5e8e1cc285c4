"""The parts of a broker that meet in etcd and call each other, without the broker around them."""

import asyncio
import contextlib
import functools
import os

import grpc
from aetcd import rpc

from rbmq._wire import protocol
from rbmq.broker._access.listeners import listen_on_all
from rbmq.broker._cluster.etcd import Etcd
from rbmq.broker._cluster.membership import Membership
from rbmq.broker._cluster.peers import Peers
from rbmq.broker._cluster.registry import Registry
from rbmq.broker._cluster.settings import ClusterSettings
from rbmq.broker._dispatcher import LoopDispatcher
from rocketbufs import Closed, Config
from rocketnet._core import IN
from tests.support.waiting import WAIT


def ask_etcd(address, method, **fields):
    """As a program other than a broker would."""
    with contextlib.closing(Etcd(ClusterSettings.read(etcd=address))) as client:
        return client.call(method, WAIT, **fields)


def keys_in(etcd, name):
    """All that etcd has of a cluster, down to when each key was last put."""
    found = ask_etcd(etcd.address, "Range", key=f"{name}/".encode(), range_end=f"{name}0".encode())
    return {each.key.decode(): (each.value, each.mod_revision) for each in found.kvs}


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


async def eventually(condition):
    async with asyncio.timeout(WAIT):
        while not (value := condition()):
            await asyncio.sleep(0.005)
    return value


class Parts(contextlib.AsyncExitStack):
    """Makes those of one cluster, and closes them. Keywords are keys of [cluster]."""

    def __init__(self, etcd, folder, config=None, listen="127.0.0.1:0"):
        super().__init__()
        self.name, self.folder, self._listen = f"test-{os.urandom(6).hex()}", folder, listen
        own = {"etcd": etcd.address, "name": self.name, "token_file": self.file("a secret")}
        self.config = (Config.load(config) if config else Config()).replace(cluster=own)

    def file(self, text):
        (path := self.folder / os.urandom(4).hex()).write_text(text)
        return path

    async def registry(self, **settings):
        registry = Registry(self.config.replace(cluster=settings).cluster)
        self.push_async_callback(registry.close)
        await registry.open()
        return registry

    def membership(self, folder, config=None, **settings):
        config = (config or self.config).replace(cluster=settings)
        membership = Membership(config, self.folder / folder)
        self.push_async_callback(membership.leave)
        return membership

    async def member(self, folder, address=None, **settings):
        membership = self.membership(folder, **settings)
        await membership.check()
        await membership.join(address or f"127.0.0.1:{1 + sum(folder.encode())}")
        return membership

    async def peers(self, folder, config=None, **settings):
        """A `Peers` that listens, with its `membership` and `id`."""
        loop, dispatcher, config = (
            asyncio.get_running_loop(),
            LoopDispatcher(),
            config or self.config,
        )
        loop.add_reader(dispatcher.descriptor, dispatcher.dispatch)
        self.callback(dispatcher.close)
        self.callback(loop.remove_reader, dispatcher.descriptor)
        address, (listener,) = listen_on_all(self._listen, config)
        self.callback(listener.close)
        membership = await self.member(folder, address, config=config, **settings)
        peers = Peers(config, membership, dispatcher)
        peers.membership, peers.id, peers.address = membership, membership.id, address
        self.push_async_callback(peers.close)

        def greet(connection, token):
            with contextlib.suppress(ConnectionError, Closed):
                if hello := connection._link.take_control(IN):
                    dispatcher.remove(token)
                    peers.accept(connection, protocol.decode_request(hello))

        def accept(_token):
            while connection := listener.poll():
                token = dispatcher.add(functools.partial(greet, connection))
                connection._link.bind(dispatcher.mailbox, IN, token)

        listener.bind(dispatcher.mailbox, dispatcher.add(accept))
        return peers


async def kill(membership):
    """As far as etcd can tell."""
    await membership.registry.close()
    await membership.leave()


def revoke(etcd, lease):
    with grpc.insecure_channel(etcd.address) as channel:
        rpc.LeaseStub(channel).LeaseRevoke(rpc.LeaseRevokeRequest(ID=lease), timeout=WAIT)


def end_lease(etcd, membership):
    """As if it had lapsed."""
    revoke(etcd, membership._attendance._alive.lease_of(membership.id))
