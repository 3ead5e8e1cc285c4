"""A broker or a cluster that tenants share, and the clients of each user."""

import tomllib

import rbmq
from examples.local_cluster import free_ports, toml_lines
from rbmq._connector.staging import Committer, StagePublisher, id_of
from tests.support.brokers import SMALL_BUFFER
from tests.support.clusters import merged
from tests.support.logs import WRITER, LogClients
from tests.support.nats import NatsClients
from tests.support.users import token
from tests.support.waiting import WAIT

EVERYTHING = {"publish": [">"], "subscribe": [">"], "admin": True}


def users_in(folder, **users):
    """The table [broker.users]. Each may do everything, unless its settings say otherwise."""
    for name in users:
        (folder / f"{name}.token").write_text(f"{token(name)}\n")
    return {
        name: {"token_file": str(folder / f"{name}.token")} | EVERYTHING | settings
        for name, settings in users.items()
    }


def tenants_in(folder, **limits):
    """Keys of [broker]: those tenants, a user of each with its name, and the operator "root"."""
    users = users_in(folder, root={}, **{name: {"tenant": name} for name in limits})
    return {"tenants": limits, "users": users}


class As(LogClients, NatsClients):
    """The clients of one user."""

    def __init__(self, user, address, config, own, nats_address=None):
        super().__init__(address, config, own)
        self.token, self.nats_address = user and token(user), nats_address

    def publisher(self, **options):
        return super().publisher(**{"token": self.token} | options)

    def subscriber(self, *patterns, **options):
        return super().subscriber(*patterns, **{"token": self.token} | options)

    def worker(self, *patterns, **options):
        return super().worker(*patterns, token=self.token, **options)

    def admin(self):
        options = {"config": self.config, "token": self.token, "timeout": WAIT}
        return self._own(rbmq.Admin(self.address, **options))

    def talker(self, *subscriptions, **options):
        return super().talker(*subscriptions, **{"auth_token": self.token} | options)

    def stager(self, writer=WRITER):
        return self._own(StagePublisher(self.address, writer, config=self.config, token=self.token))

    def commit(self, batch, *stages):
        with Committer(self.address, WAIT, config=self.config, token=self.token) as committer:
            return committer.commit(WRITER, id_of("run"), batch, stages)


class Shared:
    """An embedded broker. `settings` are what its file has, and are written anew to reload it."""

    def __init__(self, listen, basics, own, folder, **settings):
        host, self._own, self.folder = listen.rpartition(":")[0], own, folder
        basics = tomllib.loads(basics.read_text()) | {"buffer_size": SMALL_BUFFER}
        usual = {"data_dir": str(folder / "data"), "nats": f"{host}:{free_ports(host)[0]}"}
        self.settings = merged(merged(basics, {"broker": usual}), settings)
        self.path, self.config = folder / "broker.toml", folder / "client.toml"
        for_clients = {key: value for key, value in self.settings.items() if key != "broker"}
        if "tls" in for_clients:
            for_clients["tls"] = {"ca": for_clients["tls"]["ca"]}
        self.config.write_text("".join(toml_lines(for_clients)))
        self.broker = own(rbmq.Broker(listen, config=self.write()))
        self.address = self.broker.address

    def __getitem__(self, user):
        return As(user, self.address, self.config, self._own, self.broker.nats_address)

    def write(self):
        self.path.write_text("".join(toml_lines(self.settings)))
        return self.path

    def reload(self, **changes):
        self.settings = merged(self.settings, changes)
        self.write()
        self.broker.reload()

    def restart(self):
        self.broker.close()
        self.broker = self._own(rbmq.Broker(self.address, config=self.write()))

    def tenant(self, name):
        return next(each for each in self.broker.stats()["tenants"] if each["name"] == name)
