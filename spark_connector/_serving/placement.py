"""On the driver: which slice holds each subscription.

Subscriptions are kept in one order, in which those that ask for similar events are neighbours, and
that order is cut into buckets. A slice is some buckets. It needs only the events within their
hulls, and load moves from one slice to another a bucket at a time.
"""

import bisect
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from rbmq._connector import Hull, Region, filter_for
from spark_connector._serving.changes import Change, Rule
from spark_connector._serving.executors import Core

_BUCKETS_IN_SLICE = 16
_LIGHTEST_SPLIT = 8
# Slices are evened out once one of them is this far from their mean weight.
_TOO_LIGHT, _TOO_HEAVY = 0.6, 1.3
# Matches are most of the work, so they make up this many times as much weight as numbers do.
_HEAT_WEIGHT = 3
# A few matches say little, so they weigh as they would among this many.
_ENOUGH_HEAT = 20_000
# Old matches fade as new ones come, so that no more than about this many count.
_MOST_HEAT = 1_000_000


class Subscription(NamedTuple):
    change: Change
    rule: Rule
    key: tuple[Any, ...]


@dataclass(eq=False)
class Slice:
    unsent: dict[str, bytes | None] = field(default_factory=dict)
    """The compiled filters that its executor has yet to hear of. None is one that has left."""


@dataclass(eq=False)
class _Bucket:
    slice: Slice
    members: dict[str, Subscription] = field(default_factory=dict)
    heat: float = 0
    """How many matches its members have had lately."""
    hull: Hull = field(default_factory=Hull)
    departures: int = 0
    """Since the hull was made. It still covers them."""

    def renew_hull(self) -> None:
        self.hull = Hull(box for each in self.members.values() for box in each.rule.region)
        self.departures = 0


class Placement:
    def __init__(self, *, by_content: bool) -> None:
        self._by_content = by_content
        self.slices: dict[Core, Slice] = {}
        self.standing: dict[str, Subscription] = {}
        self._buckets = [_Bucket(Slice())]
        self._starts: list[tuple[Any, ...]] = [()]
        self._heat_weight = 0.0

    def apply(self, change: Change, rule: Rule | None) -> None:
        if before := self.standing.pop(change.id, None):
            bucket = self._bucket_at(before.key)
            del bucket.members[change.id]
            bucket.slice.unsent[change.id] = None
            bucket.departures += 1
        if rule:
            key = self._key_of(change.id, rule)
            bucket = self._bucket_at(key)
            bucket.members[change.id] = self.standing[change.id] = Subscription(change, rule, key)
            bucket.slice.unsent[change.id] = rule.compiled
            bucket.hull.widen(rule.region)

    def slice_for(self, id: str, rule: Rule) -> Slice:
        """Where that subscription is, or else where it would be with this rule."""
        known = self.standing.get(id)
        return self._bucket_at(known.key if known else self._key_of(id, rule)).slice

    def members_of(self, slice: Slice) -> Iterator[tuple[str, bytes]]:
        for bucket in self._buckets:
            if bucket.slice is slice:
                yield from ((id, each.rule.compiled) for id, each in bucket.members.items())

    def filter_of(self, slice: Slice, guests: Iterable[tuple[str, Rule]] = ()) -> str | None:
        """It holds for every event that can match a member of the slice, or one of `guests`."""
        hulls = {each: Hull(each.hull.region()) for each in self._buckets if each.slice is slice}
        for id, rule in guests:
            hulls.setdefault(self._bucket_at(self._key_of(id, rule)), Hull()).widen(rule.region)
        regions: list[Region] = []
        for is_wanted, run in groupby(self._buckets, hulls.__contains__):
            if is_wanted:
                regions.append(Hull(box for each in run for box in hulls[each].region()).region())
        return filter_for(regions)

    def warm(self, matches: Mapping[str, float]) -> None:
        """Takes an estimate of how many matches some subscriptions have just had."""
        fading = math.exp(-sum(matches.values()) / _MOST_HEAT)
        for bucket in self._buckets:
            bucket.heat *= fading
        for id, count in matches.items():
            if known := self.standing.get(id):
                self._bucket_at(known.key).heat += count

    def arrange(self, cores: Sequence[Core]) -> None:
        """Makes one slice for each core, and moves as few subscriptions as evens them out."""
        self.slices = {core: self.slices.get(core) or Slice() for core in cores}
        heat = sum(each.heat for each in self._buckets)
        self._heat_weight = _HEAT_WEIGHT * len(self.standing) / max(heat, _ENOUGH_HEAT)
        mean = sum(map(self._weight, self._buckets)) / len(cores)
        self._recut(max(_LIGHTEST_SPLIT, mean / _BUCKETS_IN_SLICE))

        loads = dict.fromkeys(self.slices.values(), 0.0)
        orphans = []
        for bucket in self._buckets:
            if bucket.slice in loads:
                loads[bucket.slice] += self._weight(bucket)
            else:
                orphans.append(bucket)
        self._adopt(orphans, loads, mean)
        if min(loads.values()) < _TOO_LIGHT * mean or max(loads.values()) > _TOO_HEAVY * mean:
            self._even_out(loads, mean)

    def _adopt(self, orphans: list[_Bucket], loads: dict[Slice, float], mean: float) -> None:
        """Each slice in turn is filled up, so that neighbours stay together."""
        taker = None
        for bucket in orphans:
            if taker is None or loads[taker] + self._weight(bucket) / 2 > mean:
                taker = min(loads, key=loads.__getitem__)
            loads[taker] += self._weight(bucket)
            self._move(bucket, taker)

    def _even_out(self, loads: dict[Slice, float], mean: float) -> None:
        # Those with the most load for each subscription go first, so that the fewest have to.
        offers: dict[Slice, list[_Bucket]] = {each: [] for each in loads if loads[each] > mean}
        for bucket in sorted(self._buckets, key=self._density, reverse=True):
            if bucket.members and bucket.slice in offers:
                offers[bucket.slice].append(bucket)

        def offer_to(taker: Slice) -> _Bucket | None:
            for giver in sorted(offers, key=loads.__getitem__, reverse=True):
                # A move that does not narrow the gap would be undone by the next.
                room = min(loads[giver] - loads[taker], 2 * (mean - loads[taker]))
                for bucket in offers[giver] if loads[giver] > mean else ():
                    if self._weight(bucket) < room:
                        return bucket
            return None

        for taker in sorted(loads, key=loads.__getitem__):
            while offer := offer_to(taker):
                offers[offer.slice].remove(offer)
                loads[offer.slice] -= self._weight(offer)
                loads[taker] += self._weight(offer)
                self._move(offer, taker)

    def _recut(self, heaviest: float) -> None:
        """Splits the buckets that are heavier than that, and joins far lighter neighbours."""
        buckets: list[_Bucket] = []
        starts: list[tuple[Any, ...]] = []
        for start, bucket in zip(self._starts, self._buckets, strict=True):
            weight = self._weight(bucket)
            if buckets and self._weight(buckets[-1]) + weight < heaviest / 4:
                self._move(bucket, buckets[-1].slice)
                buckets[-1].members |= bucket.members
                buckets[-1].heat += bucket.heat
                buckets[-1].renew_hull()
            elif (count := min(len(bucket.members), math.ceil(weight / heaviest))) > 1:
                pieces = _split(bucket, count)
                buckets += pieces
                starts += [start, *(next(iter(each.members.values())).key for each in pieces[1:])]
            else:
                if bucket.departures > len(bucket.members) // 4:
                    bucket.renew_hull()
                buckets.append(bucket)
                starts.append(start)
        self._buckets, self._starts = buckets, starts

    def _move(self, bucket: _Bucket, slice: Slice) -> None:
        if slice is not bucket.slice:
            bucket.slice.unsent |= dict.fromkeys(bucket.members)
            slice.unsent |= {id: each.rule.compiled for id, each in bucket.members.items()}
            bucket.slice = slice

    def _weight(self, bucket: _Bucket) -> float:
        return len(bucket.members) + bucket.heat * self._heat_weight if bucket.members else 0

    def _density(self, bucket: _Bucket) -> int:
        """Its weight for each member, so coarsely that similar neighbours stay together."""
        return (
            round(math.log(self._weight(bucket) / len(bucket.members), 4)) if bucket.members else 0
        )

    def _bucket_at(self, key: tuple[Any, ...]) -> _Bucket:
        return self._buckets[bisect.bisect_right(self._starts, key) - 1]

    def _key_of(self, id: str, rule: Rule) -> tuple[Any, ...]:
        if not self._by_content:
            return zlib.crc32(id.encode()), id
        shapes = tuple(shape for shape, _ in rule.region)
        if not rule.is_plain:  # Those with several clauses go apart, since their hulls are wide.
            return 0, shapes, rule.region, id
        # Those that ask for the same values are neighbours, whatever ranges they have besides.
        ((shape, bounds),) = rule.region
        fixed = [at for at in range(len(shape)) if bounds[2 * at] == bounds[2 * at + 1]]
        values = tuple(bounds[2 * at] for at in fixed)
        return 1, tuple(shape[at] for at in fixed), values, rule.region, id


def _split(bucket: _Bucket, count: int) -> list[_Bucket]:
    members = sorted(bucket.members.items(), key=lambda member: member[1].key)
    pieces = []
    for index in range(count):
        share = members[len(members) * index // count : len(members) * (index + 1) // count]
        pieces.append(_Bucket(bucket.slice, dict(share), bucket.heat / count))
        pieces[-1].renew_hull()
    return pieces
