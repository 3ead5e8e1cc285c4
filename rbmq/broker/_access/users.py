"""Who a client is, by its token or its certificate, and what that user may do."""

import functools
import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from rbmq._wire.encoding import check_pattern
from rbmq._wire.errors import InvalidTopic
from rbmq._wire.patterns import lies_within, overlap, summary_of
from rbmq._wire.permit import Permit
from rbmq._wire.protocol import REPLY_ADDRESSES, number_for
from rbmq._wire.token import read_tokens
from rbmq.broker._settings import UserSettings
from rbmq.broker._tenants import DEFAULT
from rocketbufs import ConfigError, NotAuthorized
from rocketnet._core import TlsContext, UsageError

_Key = TypeVar("_Key")
_MOST_PATTERNS = 1000
_WAY_OUT = "make one with `openssl rand -hex 32 > FILE`"


class Permission:
    """The patterns on which one user may do one thing."""

    def __init__(self, patterns: Sequence[str], refusal: str) -> None:
        self.patterns = patterns
        self.permit = None if ">" in patterns else Permit(patterns)
        self._refusal = refusal

    def check(self, pattern: str) -> None:
        check_pattern(pattern)
        if self.permit and not lies_within(pattern, self.patterns):
            raise NotAuthorized(
                f"{self._refusal} {pattern!r}: its permission covers {summary_of(self.patterns)}"
            )

    def touches(self, patterns: Iterable[str]) -> bool:
        return any(overlap(mine, other) for other in patterns for mine in self.patterns)


class User:
    """On a broker without users, every client is one with no name that may do everything."""

    def __init__(self, name: str | None, settings: UserSettings) -> None:
        self.name, self.settings = name, settings
        self.tenant = settings.tenant or DEFAULT
        self.is_admin = settings.admin
        self.is_operator = settings.admin and self.tenant == DEFAULT
        self.publish = Permission(settings.publish, f"the user {name!r} may not publish on")
        self.subscribe = Permission(settings.subscribe, f"the user {name!r} may not subscribe to")

    def is_same(self, other: "User") -> bool:
        """Whatever a reload has changed of what it may do."""
        return (self.name, self.tenant) == (other.name, other.tenant)

    def check_admin(self) -> None:
        if not self.is_admin:
            raise NotAuthorized(
                f"the user {self.name!r} is no admin; use an admin's token, or set admin = true"
            )

    def check_operator(self) -> None:
        self.check_admin()
        if not self.is_operator:
            raise NotAuthorized(
                f"the user {self.name!r} is an admin of the tenant {self.tenant!r} only, and this "
                "concerns all; use the token of an admin that has no tenant"
            )

    def own(self, name: str) -> str:
        """The id of a writer, or the name of a stage, made into one that no other user can name.

        That of a stage ends with its tenant's.
        """
        if self.name is None:
            return name
        writer, dash, rest = name.partition("-")
        digest = hashlib.blake2b(f"{writer}:{self.name}".encode(), digest_size=8)
        return (
            digest.hexdigest() + dash + rest + (f"@{self.tenant}" if rest and self.tenant else "")
        )

    def own_address(self, claimed: int) -> int:
        """The same for a reply address, which every subscriber that gets a request can read."""
        if self.name is None:
            return claimed
        return REPLY_ADDRESSES[number_for(self.name, str(claimed)) % len(REPLY_ADDRESSES)]

    def own_group(self, name: str) -> int:
        """The number of a group of live subscribers, which is the same in every broker."""
        is_shared = self.name is None or name in self.settings.groups
        return number_for(name) if is_shared else number_for(name, self.name)


ANYONE = User(None, UserSettings(publish=(">",), subscribe=(">",), admin=True, zero_copy=True))
NOBODY = User(None, UserSettings())


class Credentials(NamedTuple):
    """What a client has shown."""

    digest: bytes | None = None
    """Of its token."""
    names: tuple[str, ...] = ()
    """In its certificate."""
    authority: str = ""
    """The fingerprint of the one that signed that, unless another broker has checked it."""
    distrust: str = ""
    """Why its certificate does not count."""

    @classmethod
    def of(cls, token: str | None, shown: str | None) -> "Credentials":
        """`shown` is a link's `credentials`."""
        digest, (first, *names) = token and _digest(token), (shown or "").split("\n")
        if first.startswith("!"):
            return cls(digest or None, distrust=first[1:])
        return cls(digest or None, tuple(names), first)


class Users:
    """It keeps digests, not tokens. `tls` is the context with which the broker listens."""

    def __init__(
        self, configured: Iterable[tuple[str, UserSettings]], tls: "TlsContext | None" = None
    ) -> None:
        self._by_token: dict[bytes, User] = {}
        self._by_certificate: dict[str, User] = {}
        self._has_authority = functools.lru_cache(tls.has_authority) if tls else None
        for name, settings in configured:
            try:
                self._add(User(name, settings))
            except (UsageError, InvalidTopic) as error:
                raise ConfigError(f"broker.users.{name}: {error}") from None

    def __bool__(self) -> bool:
        return bool(self._by_token or self._by_certificate)

    def identify(self, credentials: Credentials) -> User:
        """A token goes before a certificate."""
        if not self:
            return ANYONE
        if credentials.digest is None:
            return self._certified(credentials)
        # The time that this takes may tell of a digest, from which no token can be found.
        if (user := self._by_token.get(credentials.digest)) is None:
            raise NotAuthorized("the broker has no user with this token; check it, and the address")
        return user

    def know(self, credentials: Credentials) -> bool:
        try:
            self.identify(credentials)
        except NotAuthorized:
            return False
        return True

    def _certified(self, credentials: Credentials) -> User:
        _, names, authority, distrust = credentials
        if authority and not (self._has_authority and self._has_authority(authority)):
            distrust = "its authority has been taken out of client_ca"
        if distrust:
            raise NotAuthorized(f"this client has no token, and its certificate fails: {distrust}")
        if not names:
            also = ", or set cert and key under [tls]" if self._by_certificate else ""
            raise NotAuthorized(
                "the broker has users, and this client has no token; "
                f"pass token=, or for the rbmq command set RBMQ_TOKEN{also}"
            )
        found = {user for name in names if (user := self._by_certificate.get(name.lower()))}
        if len(found) != 1:
            raise NotAuthorized(
                f"this client has no token, and the broker has {'more than one' if found else 'no'}"
                f" user for the names in its certificate, {summary_of(names)}"
            )
        return found.pop()

    def _add(self, user: User) -> None:
        settings = user.settings
        if max(len(settings.publish), len(settings.subscribe)) > _MOST_PATTERNS:
            raise UsageError(f"a permission has at most {_MOST_PATTERNS:,} patterns; use wildcards")
        for pattern in (*settings.publish, *settings.subscribe):
            check_pattern(pattern)
        if settings.certificate and not self._has_authority:
            raise UsageError("it has a certificate, and [tls] has no client_ca to check that with")
        if settings.certificate:
            _enter(self._by_certificate, settings.certificate.lower(), user, "certificate")
        elif settings.token_file is None:
            raise UsageError(f"it has no token_file or certificate; {_WAY_OUT}")
        for token in read_tokens(settings.token_file, _WAY_OUT) if settings.token_file else ():
            _enter(self._by_token, _digest(token), user, "token")


def _enter(users: dict[_Key, User], key: _Key, user: User, what: str) -> None:
    if (other := users.setdefault(key, user)) is not user:
        raise UsageError(f"its {what} is that of the user {other.name!r} too; give each its own")


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
