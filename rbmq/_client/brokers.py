"""The brokers that a client knows of, and which of them it tries next."""

import contextlib
import copy
from collections.abc import Iterable

from rocketbufs import Error
from rocketnet._core import Address, Timeout, UsageError, parse_address, parse_addresses

# How long a broker may leave a dial unanswered while there are others, in the first round.
_FIRST_SILENCE = 1.0
_MOST_CAUSES = 5


class Brokers:
    """In a *round*, each is tried once. Only a session's thread changes it."""

    def __init__(self, addresses: str) -> None:
        self.given = parse_addresses(addresses)
        self.current = self.given[0]
        self._known = self.given
        self._untried = list(self.given[1:])
        self._silence = _FIRST_SILENCE
        self._causes: dict[Address, str] = {}
        self._refusers: set[Address] = set()

    def __str__(self) -> str:
        return ",".join(each.with_scheme() for each in self._known)

    def __len__(self) -> int:
        return len(self._known)

    @property
    def causes(self) -> str:
        """Why each has failed since the last connection was made."""
        return "; and ".join(list(dict.fromkeys(self._causes.copy().values()))[-_MOST_CAUSES:])

    def copy(self) -> "Brokers":
        """For another session, which begins with the current one."""
        twin = copy.copy(self)
        twin.note_success()
        twin.start_round(stays=True)
        return twin

    def learn(self, advertised: Iterable[str]) -> None:
        """These are the brokers now, beside those that it was given."""
        learned = []
        for text in advertised:
            with contextlib.suppress(UsageError):
                learned.append(parse_address(text)._replace(scheme=self.current.scheme))
        self._known = tuple(dict.fromkeys([*self.given, *learned]))
        self._untried = [each for each in self._untried if each in self._known]

    def share_of(self, left: float) -> float:
        """The time for the current one, which leaves as much to each of the rest of the round."""
        return left / (1 + len(self._untried))

    def time_to_dial(self, left: float | None) -> float | None:
        return left if len(self) == 1 or left is None else min(left, self._silence)

    def note_success(self) -> None:
        self._causes, self._refusers, self._silence = {}, set(), _FIRST_SILENCE

    def note_failure(self, error: Error, *, is_refusal: bool) -> None:
        """A try that was cut short does not hide what the broker has said before."""
        if is_refusal:
            self._refusers.add(self.current)
        elif isinstance(error, Timeout) and self.current in self._refusers:
            return
        self._causes[self.current] = str(error)

    def move_on(self) -> bool:
        """To the next of this round, if there is one."""
        if has_next := bool(self._untried):
            self.current = self._untried.pop(0)
        return has_next

    def start_round(self, *, stays: bool) -> None:
        """It begins with the current one, or else ends with it."""
        known = self._known
        start = known.index(self.current) + (not stays) if self.current in known else 0
        self.current, *self._untried = known[start:] + known[:start]

    def be_more_patient(self, most: float) -> None:
        self._silence = min(2 * self._silence, max(most, _FIRST_SILENCE))
