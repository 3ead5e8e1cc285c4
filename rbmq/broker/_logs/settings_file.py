"""A log's settings, in a JSON file beside its messages."""

from pathlib import Path
from typing import Any

import msgspec

from rbmq._wire.errors import LogError
from rbmq._wire.files import explained, replace
from rbmq._wire.log_settings import LogSettings
from rocketbufs import ConfigError

_VERSION = 3
_SETTINGS = "log.json"
_ADDED_AFTER = {1: ("until_done", "copies", "shards", "id"), 2: ("copies", "shards", "id"), 3: ()}


def read_settings(folder: Path) -> LogSettings:
    return read_stored(folder)[0]


def read_stored(folder: Path) -> tuple[LogSettings, str | None]:
    """The settings, and the log's id if the folder is a copy in a cluster."""
    path = folder / _SETTINGS
    try:
        with explained(f"open the log {folder.name!r}"):
            stored = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
        if type(version := stored.pop("version", None)) is not int or version < 1:
            raise ValueError("it has no valid version")
        if version > _VERSION:
            raise LogError(
                f"{path} has format version {version}, and this broker reads up to version "
                f"{_VERSION}; upgrade RocketBufs"
            )
        id = msgspec.convert(stored.pop("id", None), str | None)
        return LogSettings.read(**stored), id
    except (ValueError, msgspec.DecodeError, ConfigError) as error:
        raise LogError(f"{path} is damaged: {error}; restore it from a backup") from None


def write_settings(folder: Path, settings: LogSettings, id: str | None = None) -> None:
    """In the oldest version that can say all of it."""
    stored = msgspec.to_builtins(settings) | {"id": id}
    version = 3 if id or settings.shards > 1 else 2 if settings.until_done else 1
    for key in _ADDED_AFTER[version]:
        del stored[key]
    replace(folder / _SETTINGS, msgspec.json.encode({"version": version} | stored))
