"""The teams that share a broker. Each has a router of its own, so no name in one means anything in
another. Logs share one list, in which those of a named tenant are called `tenant:name`."""

import re
import threading
from collections import Counter
from collections.abc import Iterator

from rbmq.broker._machine import memory_limit
from rbmq.broker._router import Router
from rbmq.broker._settings import BrokerSettings, TenantSettings
from rocketbufs import ConfigError
from rocketnet._core import Mailbox, UsageError, quote, values

DEFAULT = ""
"""The name of the tenant of all who have no other."""
TENANT_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}")
_MOST_TENANTS = 10_000


def full_name(tenant: str, name: str) -> str:
    return f"{tenant}:{name}" if tenant else name


def split_name(log: str) -> tuple[str, str]:
    """Its tenant, and the name by which that knows it."""
    tenant, _, name = log.partition(":")
    return (tenant, name) if tenant and name else (DEFAULT, log)


def check_tenants(settings: BrokerSettings) -> None:
    names = {name for name, _ in settings.tenants}
    if len(names) > _MOST_TENANTS:
        raise ConfigError(f"broker.tenants: a broker has at most {_MOST_TENANTS:,}")
    for name in names:
        if not TENANT_NAME.fullmatch(name) or name == "default":
            raise ConfigError(
                f"broker.tenants: {quote(name)} cannot name one; use up to 64 ASCII letters, "
                "digits, '_' and '-', other than \"default\""
            )
    wanted = [(f"users.{name}.tenant", user.tenant) for name, user in settings.users]
    wanted += [(f"logs.{quote(name)}", split_name(name)[0]) for name, _ in settings.logs]
    for key, tenant in wanted:
        if tenant and tenant not in names:
            hint = values.suggest(tenant, sorted(names)) if names else "add one, or leave this out"
            raise ConfigError(f"broker.{key}: there is no [broker.tenants.{tenant[:80]}]; {hint}")


class Tenant:
    def __init__(self, name: str, router: Router) -> None:
        self.name, self.router = name, router
        self.settings = TenantSettings()
        self.max_memory = self.connections = 0
        self.refused: Counter[str] = Counter()
        """By their causes."""

    @property
    def max_payload(self) -> int:
        """What its clients may send. A message has to be whole in memory, beside others."""
        return min(self.router.max_payload, self.max_memory // 4)

    def configure(self, settings: TenantSettings, max_staged: int, max_memory: int) -> None:
        self.settings = settings
        self.max_memory = min(settings.max_memory or max_memory, max_memory)
        self.router.set_limits(settings, max_staged, max_memory)


class Tenants:
    """Any thread may ask for one. One that the config lacks has no limits of its own: it is left
    from an earlier config, or known only to other brokers."""

    def __init__(self, settings: BrokerSettings) -> None:
        self._max_staged = settings.max_staged
        self._lock = threading.RLock()
        self._binding: tuple[Mailbox, int] | None = None
        router = Router.of_default(settings.max_message_size, settings.resume_within)
        self.default = Tenant(DEFAULT, router)
        self._by_name = {DEFAULT: self.default}
        self._has_routed = False
        self.configure(settings)

    def __getitem__(self, name: str) -> Tenant:
        with self._lock:
            if name not in self._by_name:
                router = self.default.router.beside(name)
                self._by_name[name] = tenant = Tenant(name, router)
                tenant.configure(TenantSettings(), self._max_staged, self.max_memory)
                if self._binding:
                    router.bind(*self._binding)
            return self._by_name[name]

    def __iter__(self) -> Iterator[Tenant]:
        return iter(list(self._by_name.values()))

    def seen_by(self, viewer: str) -> list[Tenant]:
        """Those of which an admin of that one may know."""
        return [self[viewer]] if viewer else sorted(self, key=lambda each: each.name)

    def check_known(self, name: str) -> None:
        if name and name not in self._configured:
            raise UsageError(f"the broker's config has no tenant {quote(name)}")

    def router_of(self, log: str) -> Router:
        return self[split_name(log)[0]].router

    def configure(self, settings: BrokerSettings) -> None:
        """Takes the limits from `settings`."""
        with self._lock:
            self._configured = configured = dict(settings.tenants)
            self.max_memory = settings.max_memory or memory_limit() // 2
            for name in configured.keys() | self._by_name.keys():
                own = configured.get(name, TenantSettings())
                self[name].configure(own, self._max_staged, self.max_memory)

    def bind(self, mailbox: Mailbox, token: int) -> None:
        """As `Router.bind`, for each that there is or will be."""
        with self._lock:
            self._binding = mailbox, token
            for tenant in self:
                tenant.router.bind(mailbox, token)

    def has_routed(self) -> bool:
        self._has_routed = self._has_routed or any(t.router.stats()["messages_in"] for t in self)
        return self._has_routed

    def have_dealt(self) -> bool:
        """Whether every group that has members has nothing more for them."""
        return all(each.backlog == each.deserted for t in self for each in t.router.groups())
