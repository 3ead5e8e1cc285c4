"""Points on the Earth, and queries by distance."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from examples.context_broker.ngsi import fields
from examples.context_broker.ngsi.errors import BadRequest, NotSupportedQuery, shown

TYPES = frozenset({"geo:point", "geo:json", "geo:line", "geo:box", "geo:polygon"})
EARTH_RADIUS = 6_371_008.8
_OTHER_RELATIONS = ("coveredBy", "intersects", "equals", "disjoint")
_OTHER_SHAPES = ("line", "box", "polygon")
# Widens a box by about 10 m, which is more than the rounding of any step.
_MARGIN = 1e-4


class Point(NamedTuple):
    latitude: float
    longitude: float


def _point(latitude: Any, longitude: Any, what: str) -> Point:
    if not all(type(each) in (int, float) for each in (latitude, longitude)):
        raise BadRequest(f"{what} needs two numbers, a latitude and a longitude")
    if abs(latitude) > 90 or abs(longitude) > 180:
        raise BadRequest(f"{what} needs a latitude within ±90 and a longitude within ±180")
    return Point(float(latitude), float(longitude))


def _point_in_text(text: str, what: str) -> Point:
    latitude, _, longitude = text.partition(",")
    return _point(fields.number(latitude.strip()), fields.number(longitude.strip()), what)


def location(kind: str, value: Any, what: str) -> Point:
    """The place that an attribute with one of `TYPES` gives."""
    match kind, value:
        case "geo:point", str():
            return _point_in_text(value, what)
        case "geo:json", {"type": "Point", "coordinates": [x, y] | [x, y, int() | float()]}:
            return _point(y, x, what)
    raise BadRequest(
        f'{what}: a location must be a geo:point such as "40.42, -3.55", or a geo:json Point; '
        "to store another shape, give it the type StructuredValue"
    )


def distance(one: Point, other: Point) -> float:
    """In metres, along a great circle."""
    north, other_north = math.radians(one.latitude), math.radians(other.latitude)
    east = math.radians(other.longitude - one.longitude)
    haversine = (
        math.sin((other_north - north) / 2) ** 2
        + math.cos(north) * math.cos(other_north) * math.sin(east / 2) ** 2
    )
    return 2 * EARTH_RADIUS * math.asin(math.sqrt(min(1, haversine)))


@dataclass(frozen=True)
class Near:
    centre: Point
    least: float
    most: float

    def includes(self, point: Point | None) -> bool:
        return point is not None and self.least <= distance(self.centre, point) <= self.most

    def box(self) -> tuple[Point, Point]:
        """The south-west and north-east corners of a box around the circle.

        If the box crosses the 180th meridian, its western longitude is the greater.
        """
        latitude, longitude = self.centre
        radius = min(180, math.degrees(self.most / EARTH_RADIUS) + _MARGIN)
        south, north = latitude - radius, latitude + radius
        if south <= -90 or north >= 90:
            return Point(south, -180), Point(north, 180)
        ratio = math.sin(math.radians(radius)) / math.cos(math.radians(latitude))
        width = math.degrees(math.asin(min(1, ratio)))
        west, east = ((longitude + side + 180) % 360 - 180 for side in (-width, width))
        return Point(south, west), Point(north, east)


def near(georel: str | None, geometry: str | None, coords: str | None) -> Near | None:
    if georel is geometry is coords is None:
        return None
    if georel is None or geometry is None or coords is None:
        raise BadRequest("a geographical query needs all of georel, geometry and coords")
    relation, *modifiers = georel.split(";")
    if relation in _OTHER_RELATIONS or geometry in _OTHER_SHAPES:
        raise NotSupportedQuery("only georel=near with geometry=point is supported")
    if (relation, geometry) != ("near", "point"):
        raise BadRequest(f"unknown georel {shown(relation)} or geometry {shown(geometry)}")
    metres: dict[str, float] = {}
    for modifier in modifiers:
        key, _, text = modifier.partition(":")
        value = fields.number(text)
        if key not in {"minDistance", "maxDistance"} - metres.keys() or value is None or value < 0:
            raise BadRequest(f"georel: {shown(modifier)} is repeated, or not like maxDistance:500")
        metres[key] = value
    least, most = metres.get("minDistance", 0), metres.get("maxDistance", math.inf)
    if not metres or least > most:
        raise BadRequest("georel=near needs a minDistance, or a maxDistance that is not below it")
    return Near(_point_in_text(coords, "coords"), least, most)
