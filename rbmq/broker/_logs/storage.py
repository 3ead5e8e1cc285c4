"""All that the broker keeps on disk."""

import contextlib

from rbmq._wire.errors import LogError
from rbmq.broker._dispatcher import LoopDispatcher
from rbmq.broker._logs.backups import Backups
from rbmq.broker._logs.batches import Replay
from rbmq.broker._logs.catalogue import NO_DATA_DIR, Catalogue
from rbmq.broker._logs.disk import DataDir
from rbmq.broker._logs.logs import check_configured
from rbmq.broker._logs.stages import Stages
from rbmq.broker._settings import settings_of
from rbmq.broker._tenants import Tenants
from rocketbufs import Config, ConfigError


class Storage:
    """The constructor and `close` wait for the disk."""

    def __init__(
        self,
        config: Config,
        tenants: Tenants,
        dispatcher: LoopDispatcher,
        replay: Replay,
    ) -> None:
        settings = settings_of(config)
        configured = check_configured(settings.logs)
        if configured and settings.data_dir is None:
            raise ConfigError(f"broker.logs: {NO_DATA_DIR}")
        self._stages: Stages | None = None
        self._backups: Backups | None = None
        with contextlib.ExitStack() as undo:
            disk = None if settings.data_dir is None else DataDir(settings.data_dir)
            if disk:
                undo.callback(disk.close)
            self.logs = Catalogue(tenants, dispatcher, disk, configured, settings.resume_within)
            undo.callback(self.logs.close)
            if disk:
                self._stages = Stages(tenants, disk, self.logs, settings.stage_timeout, replay)
                undo.callback(self._stages.close)
                undo.callback(disk.finish)
                self._backups = Backups(disk, self.logs, self._stages)
            self.close = undo.pop_all().close

    @property
    def stages(self) -> Stages:
        if self._stages is None:
            raise LogError(f"exactly once needs a log, and {NO_DATA_DIR}")
        return self._stages

    @property
    def backups(self) -> Backups:
        if self._backups is None:
            raise LogError(f"there is nothing to back up: {NO_DATA_DIR}")
        return self._backups

    async def start(self) -> None:
        """Returns once it has finished what an earlier broker has left undone."""
        if self._stages is not None:
            self._stages.watch()
            await self._stages.finish_decided()
