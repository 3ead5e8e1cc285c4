"""Making and opening the folder of one shard."""

import logging

from rbmq._wire.files import sync
from rbmq._wire.log_settings import LogSettings
from rbmq.broker._dispatcher import LoopDispatcher
from rbmq.broker._logs.disk import DataDir, Place
from rbmq.broker._logs.log import Log
from rbmq.broker._logs.settings_file import write_settings
from rbmq.broker._tenants import Tenants

_log = logging.getLogger("rbmq.broker")


def make_shard(
    tenants: Tenants, disk: DataDir, place: Place, settings: LogSettings, id: str | None = None
) -> None:
    """The folder gets its name once it is whole."""
    draft = disk.trash_in(disk.logs)
    draft.mkdir()
    Log(tenants.router_of(place.name), draft, True, id=id).close()
    write_settings(draft, settings, id)
    draft.rename(place.folder)
    sync(disk.logs)


def open_shard(tenants: Tenants, place: Place, settings: LogSettings, id: str | None = None) -> Log:
    router = tenants.router_of(place.name)
    log = Log(router, place.folder, False, settings.max_age, settings.max_size, id=id)
    if log.cut:
        _log.warning(
            "cut %d bytes of an unfinished write off the log %r", log.cut, place.folder.name
        )
    return log


def watch_faults(log: Log, name: str, dispatcher: LoopDispatcher) -> int:
    """Logs when it cannot be written, and when it can again. Returns the token to remove."""
    had_fault = False

    def log_fault(token: int) -> None:
        nonlocal had_fault
        if fault := log.stats().fault:
            _log.error("the log %r is in trouble: %s", name, fault)
        elif had_fault:
            _log.warning("the log %r can be written again", name)
        had_fault = bool(fault)

    log.bind(dispatcher.mailbox, token := dispatcher.add(log_fault))
    return token
