"""The types of what a program gives to be published."""

from collections.abc import Mapping
from typing import TypeAlias

from rocketnet._core import BytesLike

Headers: TypeAlias = Mapping[str, str | bytes | int | float | bool] | None
BatchItem: TypeAlias = tuple[str, BytesLike | str] | tuple[str, BytesLike | str, Headers]
