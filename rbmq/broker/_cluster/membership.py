"""Which brokers a cluster has, and whether this one may be among them."""

import ipaddress
import logging
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from rbmq.broker._cluster.attendance import Attendance, Barred, Presence
from rbmq.broker._cluster.blocking import in_thread
from rbmq.broker._cluster.etcd import prefix_of
from rbmq.broker._cluster.identity import Id, Identity, new_id, read_identity, write_identity
from rbmq.broker._cluster.registry import Registry
from rbmq.broker._cluster.settings import cluster_settings_of
from rbmq.broker._cluster.tokens import WAY_OUT, TokenHashes, Tokens
from rbmq.broker._settings import settings_of
from rocketbufs import Config, ConfigError, NotAuthorized
from rocketnet._core import Address, parse_address

__all__ = ["Member", "Membership", "Presence"]

_log = logging.getLogger("rbmq.broker")
_VERSION = 1


class Member(msgspec.Struct, frozen=True):
    address: str
    removed: bool = False
    nats: str | None = None
    """Where NATS clients reach it."""


class _Charter(msgspec.Struct, frozen=True):
    id: Id
    version: int


class Membership:
    def __init__(self, config: Config, data_dir: Path) -> None:
        self._config, self._data_dir = config, data_dir
        self._settings = cluster_settings_of(config)
        self._nats: str | None = None
        self.lease = self._settings.lease
        self.tokens = Tokens(self._settings.token_file)
        self._identity = read_identity(data_dir)
        self.is_new = self._identity is None
        self.id = self._identity.broker if self._identity else new_id()
        self.cluster_id = self._identity.cluster_id if self._identity else ""
        self.registry = Registry(self._settings)
        self.members = self.registry.table("members/", Member)
        self._attendance = Attendance(config, self.registry, self.id)
        self.present, self.barred = self._attendance.present, self._attendance.barred
        self._charter = self.registry.table("cluster/", _Charter)
        self._hashes = self.registry.table("token/", TokenHashes)
        self._own_hashes: TokenHashes | None = None

    @property
    def session(self) -> str | None:
        """That of this broker's presence, for as long as the mirror shows it."""
        return self._attendance.session

    def is_working(self, broker: str) -> bool:
        presence = self.present.get(broker)
        return presence is not None and not presence.stopping

    async def check(self) -> None:
        """Loads the mirror, and raises if this broker may not join. It changes nothing."""
        if settings_of(self._config).users:
            self._require_token("the broker has users")
        if self._settings.advertise is not None:
            self._address_for(settings_of(self._config).listen)
        await self.registry.open()
        await self._verify()

    async def join(self, listening_on: str, nats: str | None = None) -> None:
        """Each step can be repeated, so the next start completes a join that was cut short."""
        address = self._address_for(listening_on)
        self._nats = nats and _nats_address(nats, address)
        while True:
            await self._verify()
            for other in self._others_at(address):
                await self._attendance.outlast(
                    other,
                    f"the broker {other}, which is running, advertises {address} too; "
                    "give each broker its own address with --advertise",
                )
            if "id" not in self._charter:
                await self._found()
            elif await self._enter(address):
                break
        self._warn_of_other_limits()

    async def begin_stopping(self) -> None:
        """Tells the others, if etcd answers."""
        await self._attendance.begin_stopping()

    async def leave(self) -> None:
        """At any stage, and any number of times. The broker stays a member."""
        try:
            await self._attendance.leave()
        finally:
            await self.registry.close()

    async def remove(self, id: str) -> None:
        """Marks a member, so that its copies are moved. Until it is forgotten, it may still run."""
        while (member := self.members.get(id)) and not member.removed:
            change = self.members.put(id, replace(member, removed=True))
            await self.registry.swap([self.members.unchanged(id)], [change])

    async def forget(self, id: str) -> None:
        """Deletes a member, with its presence, and bars its data directory for good."""
        while member := self.members.get(id):
            changes = [self.members.delete(id), *self._attendance.erase(id)]
            changes.append(self.barred.put(id, Barred(member.address)))
            await self.registry.swap([self.members.unchanged(id)], changes)

    # Whether it may join

    def _require_token(self, reason: str) -> None:
        if self._settings.token_file is None:
            raise ConfigError(
                f"{reason}, so brokers must prove to each other who they are; "
                f"set token_file under [cluster]: {WAY_OUT}"
            )

    def _address_for(self, listening_on: str) -> str:
        text = self._settings.advertise or listening_on
        address = parse_address(text)
        try:
            host = ipaddress.ip_address(address.host)
        except ValueError:
            is_loopback, is_wildcard = address.host == "localhost", False
        else:
            is_loopback, is_wildcard = host.is_loopback, host.is_unspecified
        if is_wildcard or not address.port:
            raise ConfigError(
                f"other brokers and clients cannot connect to {text}; say where they reach this "
                "broker with --advertise HOST:PORT, or with advertise under [cluster]"
            )
        if not is_loopback:
            self._require_token(f"other machines can reach {address}")
        return f"{address.scheme}://{address}" if address.scheme else str(address)

    async def _verify(self) -> None:
        self._verify_directory()
        await self._verify_token()
        await self._attendance.outlast(
            self.id,
            f"the broker {self.id} is running already, so {self._data_dir} is its data directory "
            "or a copy of that; stop that broker, or give this one an empty directory",
        )

    def _verify_directory(self) -> None:
        name, charter, identity = self._settings.name, self._charter.get("id"), self._identity
        if charter is None and self._charter.unchanged("id").revision:
            raise ConfigError(f"{prefix_of(self._settings)}cluster/id in etcd is malformed")
        if charter and charter.version != _VERSION:
            raise ConfigError(f"the cluster {name!r} is of a later release; upgrade this broker")
        if identity and (charter is None or charter.id != identity.cluster_id):
            found = f"the cluster {name!r} in this etcd is another ({charter and charter.id})"
            if charter is None:
                found = f"this etcd has no cluster {name!r}: it is another etcd, or was emptied"
            raise ConfigError(
                f"the data directory {self._data_dir} belongs to the cluster {identity.cluster!r} "
                f"({identity.cluster_id}), and {found}; check etcd and name under [cluster], "
                "or give this broker an empty directory"
            )
        if self.id in self.barred:
            raise ConfigError(
                f"the data directory {self._data_dir} is that of the broker {self.id}, which was "
                "removed from the cluster; to join as a new broker, start with an empty directory"
            )

    async def _verify_token(self) -> None:
        known = self._hashes.get("hashes")
        if self._own_hashes is None or (known and known.salt != self._own_hashes.salt):
            self._own_hashes = await in_thread(partial(self.tokens.hashed, known), "rbmq-token")
        if known is None or not set(known.hashes).isdisjoint(self._own_hashes.hashes):
            return
        cluster, path = f"the cluster {self._settings.name!r}", self._settings.token_file
        if path is None:
            raise NotAuthorized(f"{cluster} has a token; set token_file under [cluster]")
        if known.hashes == (b"",):
            raise NotAuthorized(
                f"{cluster} has no token, and this broker has one; remove token_file, or stop all "
                f"brokers and delete {prefix_of(self._settings)}token/hashes in etcd"
            )
        raise NotAuthorized(
            f"the token in {path} is not that of {cluster}; copy the file from one of its brokers"
        )

    def _others_at(self, address: str) -> list[str]:
        return [
            id for id, each in self.members.items() if each.address == address and id != self.id
        ]

    def _warn_of_other_limits(self) -> None:
        mine = settings_of(self._config).max_message_size
        if others := {each.max_message_size for each in self.present.values()} - {mine}:
            _log.warning(
                "max_message_size is %d here and %s on other brokers; until all agree, "
                "publish nothing larger than the least",
                mine,
                " or ".join(map(str, sorted(others))),
            )

    # Joining

    async def _found(self) -> None:
        assert self._own_hashes
        changes = [self._charter.put("id", _Charter(new_id(), _VERSION))]
        changes.append(self._hashes.put("hashes", self._own_hashes))
        await self.registry.swap([self._charter.absent("id")], changes)

    async def _enter(self, address: str) -> bool:
        """False if something has changed that must be verified again."""
        conditions = [self._hashes.unchanged("hashes"), self.members.unchanged(self.id)]
        self._verify_directory()
        await self._verify_token()
        assert self._own_hashes
        self.cluster_id = self._charter["id"].id
        self.registry.anchor(self._charter.unchanged("id"))
        if self._identity is None:
            # Before etcd knows the broker, so that it never has a member whose disk does not.
            identity = Identity(self._settings.name, self.cluster_id, self.id)
            await in_thread(partial(write_identity, self._data_dir, identity), "rbmq-disk")
            self._identity = identity
        before = self.members.get(self.id)
        changes = [
            self.members.put(self.id, Member(address, bool(before and before.removed), self._nats))
        ]
        changes.append(self._hashes.put("hashes", self._own_hashes))
        for other in () if before else self._others_at(address):
            conditions += self.members.unchanged(other), self.present.absent(other)
            changes.append(self.members.put(other, Member(address, removed=True)))
        return await self._attendance.appear(conditions, changes)


def _nats_address(listening_on: str, advertised: str) -> str | None:
    """None if the clients of other machines could not reach it."""
    own, host = parse_address(listening_on), parse_address(advertised).host
    bound = ipaddress.ip_address(own.host)
    if bound.is_unspecified:
        return str(Address(None, host, own.port))
    return None if bound.is_loopback and host not in (own.host, "localhost") else listening_on
