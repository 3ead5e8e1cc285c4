"""Delivers notifications from the work queue.

The queue is ordered and each subscription has its own topic. So a subscription has one job out at
a time, and a job that waits for its retry holds back no other subscription.
"""

import asyncio
import logging
import time

import aiohttp
from msgspec.structs import replace

import rbmq
import rbmq.aio
from examples.context_broker.allow_list import AllowList
from examples.context_broker.connection import through_outages
from examples.context_broker.ngsi import fields
from examples.context_broker.ngsi.errors import BadRequest
from examples.context_broker.ngsi.subscriptions import Counters, Subscription
from examples.context_broker.state import Deliveries
from examples.context_broker.store import Store

_SECONDS_TO_ANSWER = 10
_SECONDS_BETWEEN_SAVES = 1
# A job also ages while the context broker is down, so one failure is no reason to give it up.
_SECONDS_OF_GRACE = 600
# These answers object to the notification itself, so sending it again would not help.
_FINAL = (400, 413, 422)

_log = logging.getLogger("context")


class Webhooks:
    def __init__(
        self, worker: rbmq.aio.Worker, store: Store, allowed: AllowList, retry_for: float
    ) -> None:
        self._worker, self._store = worker, store
        self._allowed, self._retry_for = allowed, retry_for
        self._unsaved: dict[str, Deliveries] = {}
        self._failing_since: dict[str, float] = {}

    def deliveries(self, subscription_id: str) -> Deliveries:
        return (
            self._unsaved.get(subscription_id)
            or self._store.state.row(Deliveries, subscription_id)
            or Deliveries(subscription_id)
        )

    async def run(self) -> None:
        session = aiohttp.ClientSession(
            # With a limit, receivers that hang could take all the connections.
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            trust_env=False,  # No proxy from the environment, and no passwords from .netrc.
        )
        async with session, asyncio.TaskGroup() as group:
            group.create_task(self._keep_saving())
            async for job in self._worker:
                group.create_task(self._do(job, session))

    async def save(self) -> None:
        for deleted in self._failing_since.keys() - self._store.state.subscriptions.keys():
            del self._failing_since[deleted]
        for subscription_id, deliveries in list(self._unsaved.items()):
            await self._store.note(deliveries)
            if self._unsaved.get(subscription_id) is deliveries:
                del self._unsaved[subscription_id]

    async def _keep_saving(self) -> None:
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_SAVES)
            await through_outages("saving the counters", self.save)

    async def _do(self, job: rbmq.Job, session: aiohttp.ClientSession) -> None:
        subscription = self._store.state.subscriptions.get(job.topic.rpartition(".")[2])
        offset = int(job.headers["offset"])
        if subscription is None:
            # Until the deletion is on disk, a crash would bring the subscription back. And after
            # this term, the subscription may be a new one.
            await through_outages("dropping a notification", self._store.term.mark)
            job.ack()
            return
        # After a crash, the matcher may queue a notification a second time.
        if offset <= (before := self.deliveries(subscription.id)).offset:
            job.ack()
            return
        if self._is_hopeless(subscription.id, job):
            _log.warning(
                "subscription %s: gave up a notification of %s", subscription.id, job.timestamp
            )
            job.ack()
            return
        answer = await self._post(subscription, job, session)
        counters = _counted(before.counters, answer)
        if counters.fails_counter:
            _log.warning("subscription %s: %s", subscription.id, counters.last_failure_reason)
        if counters.fails_counter and answer not in _FINAL:
            self._failing_since.setdefault(subscription.id, time.monotonic())
            self._unsaved[subscription.id] = replace(before, counters=counters)
            job.retry()
        else:
            self._failing_since.pop(subscription.id, None)
            self._unsaved[subscription.id] = replace(before, counters=counters, offset=offset)
            job.ack()

    def _is_hopeless(self, subscription_id: str, job: rbmq.Job) -> bool:
        assert job.timestamp is not None
        age, now = time.time() - job.timestamp.timestamp(), time.monotonic()
        failing_for = now - self._failing_since.get(subscription_id, now)
        return age > self._retry_for and failing_for > min(self._retry_for, _SECONDS_OF_GRACE)

    async def _post(
        self, subscription: Subscription, job: rbmq.Job, session: aiohttp.ClientSession
    ) -> int | str:
        """The status of the receiver's answer, or why there is none."""
        http = subscription.terms.notification.http
        headers = {
            "Content-Type": "application/json; charset=utf-8",
            "Ngsiv2-AttrsFormat": str(job.headers["form"]),
            "Fiware-ServicePath": str(job.headers["path"]),
            "Fiware-Correlator": f"{subscription.id}-{int(job.headers['offset'])}",
        }
        if subscription.service:
            headers["Fiware-Service"] = subscription.service
        seconds = http.timeout / 1000 or _SECONDS_TO_ANSWER
        try:
            async with session.post(
                self._allowed.checked(http.url),
                data=job.data,
                headers=headers,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=seconds),
            ) as response:
                return response.status
        except TimeoutError:
            return f"no answer within {seconds:g} s"
        except (BadRequest, aiohttp.ClientError, OSError, ValueError) as error:
            # It can quote what the receiver sent, and ends up on a terminal.
            return str(error)[:300].encode("unicode_escape").decode()


def _counted(counters: Counters, answer: int | str) -> Counters:
    now = fields.date_text(time.time())
    counters = replace(counters, times_sent=counters.times_sent + 1, last_notification=now)
    if isinstance(answer, int) and 200 <= answer < 300:
        return replace(counters, fails_counter=0, last_success=now, last_success_code=answer)
    reason = f"the receiver answered {answer}" if isinstance(answer, int) else answer
    failures = counters.fails_counter + 1
    return replace(counters, fails_counter=failures, last_failure=now, last_failure_reason=reason)
