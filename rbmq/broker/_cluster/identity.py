"""cluster.json: which broker of which cluster a data directory is."""

import os
from pathlib import Path
from typing import Annotated, TypeAlias

import msgspec

from rbmq._wire.files import explained, make_folder, replace
from rocketbufs import ConfigError

FILE_NAME = "cluster.json"
_VERSION = 1

Id: TypeAlias = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]


class _Versioned(msgspec.Struct, frozen=True, kw_only=True):
    version: int = _VERSION


class Identity(_Versioned, frozen=True):
    cluster: str
    """Its name, for people. Another cluster may have the same."""
    cluster_id: Id
    broker: Id


def new_id() -> str:
    return os.urandom(8).hex()


def read_identity(data_dir: Path) -> Identity | None:
    path = data_dir / FILE_NAME
    with explained(f"use the data directory {data_dir}"):
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            return None
    try:
        if (version := msgspec.json.decode(content, type=_Versioned).version) == _VERSION:
            return msgspec.json.decode(content, type=Identity)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise ConfigError(
            f"{path} is damaged ({error}); start this broker with an empty data directory, "
            "and it joins as a new one"
        ) from None
    raise ConfigError(f"{path} has version {version}, which this release cannot read; upgrade it")


def write_identity(data_dir: Path, identity: Identity) -> None:
    with explained(f"write {data_dir / FILE_NAME}"):
        replace(make_folder(data_dir) / FILE_NAME, msgspec.json.encode(identity) + b"\n")


def refuse_if_clustered(data_dir: str | Path) -> None:
    """Alone, a broker would show what was never committed, and append what no other copy has."""
    if identity := read_identity(Path(data_dir)):
        raise ConfigError(
            f"the data directory {data_dir} belongs to the cluster {identity.cluster!r}; "
            "start the broker with --etcd, or with etcd under [cluster]"
        )
