"""Who a client is, by its token, and what that user may do."""

import hashlib
import hmac
from collections.abc import Iterable, Sequence

from rbmq._wire.encoding import check_pattern
from rbmq._wire.errors import InvalidTopic
from rbmq._wire.patterns import lies_within, overlap, summary_of
from rbmq._wire.permit import Permit
from rbmq._wire.token import MOST_BYTES, token_of
from rbmq.broker._settings import UserSettings
from rocketbufs import ConfigError, NotAuthorized
from rocketnet._core import UsageError

_MOST_PATTERNS = 1000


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
        self.name = name
        self.is_admin = settings.admin
        self.publish = Permission(settings.publish, f"the user {name!r} may not publish on")
        self.subscribe = Permission(settings.subscribe, f"the user {name!r} may not subscribe to")

    def check_admin(self) -> None:
        if not self.is_admin:
            raise NotAuthorized(
                f"the user {self.name!r} is no admin; use an admin's token, or set admin = true"
            )

    def own(self, name: str) -> str:
        """The id of a writer, or the name of a stage, made into one that no other user can name."""
        if self.name is None:
            return name
        writer, dash, rest = name.partition("-")
        digest = hashlib.blake2b(f"{writer}:{self.name}".encode(), digest_size=8)
        return digest.hexdigest() + dash + rest


ANYONE = User(None, UserSettings(publish=(">",), subscribe=(">",), admin=True))
NOBODY = User(None, UserSettings())


class Users:
    """It keeps digests, not tokens."""

    def __init__(self, configured: Iterable[tuple[str, UserSettings]]) -> None:
        self._users: dict[bytes, User] = {}
        for name, settings in configured:
            try:
                self._add(name, settings)
            except (UsageError, InvalidTopic) as error:
                raise ConfigError(f"broker.users.{name}: {error}") from None

    def identify(self, token: str | None) -> User:
        if not self._users:
            return ANYONE
        if token is None:
            raise NotAuthorized(
                "the broker has users, and this client has no token; "
                "pass token=, or for the rbmq command set RBMQ_TOKEN"
            )
        # Every digest is compared in full, so the time taken tells nothing of any token.
        offered = _digest(token)
        found = [user for known, user in self._users.items() if hmac.compare_digest(known, offered)]
        if not found:
            raise NotAuthorized("the broker has no user with this token; check it, and the address")
        return found[0]

    def _add(self, name: str, settings: UserSettings) -> None:
        if max(len(settings.publish), len(settings.subscribe)) > _MOST_PATTERNS:
            raise UsageError(f"a permission has at most {_MOST_PATTERNS:,} patterns; use wildcards")
        for pattern in (*settings.publish, *settings.subscribe):
            check_pattern(pattern)
        if other := self._users.get(digest := _digest(_read_token(settings.token_file))):
            raise UsageError(f"its token is that of the user {other.name!r} too; give each its own")
        self._users[digest] = User(name, settings)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def _read_token(path: str | None) -> str:
    way_out = "make one with `openssl rand -hex 32 > FILE`"
    if path is None:
        raise UsageError(f"it has no token_file; {way_out}")
    try:
        with open(path, encoding="utf-8") as file:
            return token_of(file.read(64 * MOST_BYTES)) or ""
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as that, or {way_out}") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}; {way_out}") from None
