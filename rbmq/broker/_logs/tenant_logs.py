"""The logs of one tenant, under the names by which that knows them."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from rbmq._wire.log_settings import LogSettings
from rbmq.broker._logs.entries import Entry
from rbmq.broker._logs.kept_log import KeptLog
from rbmq.broker._logs.logs import Logs, refuse_name
from rbmq.broker._logs.replies import Reply, ShardRequest
from rbmq.broker._tenants import full_name, split_name


class _Settings(Mapping[str, LogSettings]):
    def __init__(self, whole: Mapping[str, LogSettings], tenant: str) -> None:
        self._whole, self._tenant = whole, tenant

    def __getitem__(self, name: str) -> LogSettings:
        if ":" in name:
            raise KeyError(name)
        return self._whole[full_name(self._tenant, name)]

    def __iter__(self) -> Iterator[str]:
        return (name for tenant, name in map(split_name, self._whole) if tenant == self._tenant)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class TenantLogs(Logs):
    """A view of the `whole`, through which nothing of another tenant's can be seen or named."""

    def __init__(self, whole: Logs, tenant: str) -> None:
        self._whole, self._tenant = whole, tenant

    @property
    def settings(self) -> Mapping[str, LogSettings]:
        return _Settings(self._whole.settings, self._tenant)

    def led(self) -> Iterator[KeptLog]:
        return (kept for kept in self._whole.led() if split_name(kept.name)[0] == self._tenant)

    async def create(self, name: str, settings: LogSettings) -> None:
        await self._whole.create(self._full(name), settings)

    async def update(self, name: str, changes: Mapping[str, object]) -> None:
        await self._whole.update(self._known(name), changes)

    async def delete(self, name: str) -> None:
        await self._whole.delete(self._known(name))

    async def _describe(self, name: str, shard: int, *, in_full: bool) -> Entry:
        return await self._whole._describe(self._full(name), shard, in_full=in_full) | {
            "name": name
        }

    async def _administer(self, shard: int, request: ShardRequest) -> Reply:
        return await self._whole._administer(shard, replace(request, log=self._full(request.log)))

    def _name_of(self, kept: KeptLog) -> str:
        return split_name(kept.name)[1]

    def _known(self, name: str) -> str:
        """Or an error that suggests names as this tenant knows them."""
        full = self._full(name)
        self.settings_of(name)
        return full

    def _full(self, name: str) -> str:
        if ":" in name or not name:
            raise refuse_name(name)
        return full_name(self._tenant, name)
