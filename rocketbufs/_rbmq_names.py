"""The manual shows RBMQ's errors, and its tables of the config, under `rocketbufs` as well.

`rbmq` owns them, so it is imported at the moment when a program first asks for one.
"""

import importlib
from types import ModuleType

from rocketnet import Error
from rocketnet._core import find_tables_with

_ERRORS = {"InvalidFilter", "InvalidTopic", "LogError", "NoResponders"}


def _rbmq() -> ModuleType:
    return importlib.import_module("rbmq")


def __getattr__(name: str) -> type[Error]:
    if name not in _ERRORS:
        raise AttributeError(f"module 'rocketbufs' has no attribute {name!r}")
    error: type[Error] = getattr(_rbmq(), name)
    return error


find_tables_with(_rbmq)
