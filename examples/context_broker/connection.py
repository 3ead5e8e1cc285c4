"""Where RBMQ is, and what the context broker keeps there."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Literal

import rbmq
import rbmq.aio
from examples.context_broker.ngsi.errors import ServiceUnavailable

STATE_LOG, STATE_TOPICS = "ngsi-state", "ngsi.state.>"
QUEUE_LOG, QUEUE_TOPICS = "ngsi-webhooks", "ngsi.webhook.*"
# In the state log: how the topics of changes begin, and the topic of edits to subscriptions.
CHANGES, EDITS = "ngsi.state.change.", "ngsi.state.subscription"
# How many seconds a request waits for RBMQ.
PATIENCE = 10
# What a call raises while RBMQ is away or cannot write.
OUTAGE = (rbmq.Error, TimeoutError, ServiceUnavailable)

_log = logging.getLogger("context")


def changes_topic(service: str) -> str:
    """A service's name is only letters, digits and `_`, but may be empty."""
    return f"{CHANGES}_{service}"


def queue_topic(subscription_id: str) -> str:
    return f"ngsi.webhook.{subscription_id}"


class Connection:
    """Makes the clients. Its constructor blocks, and creates the logs if they are missing."""

    def __init__(self, address: str, config: rbmq.Config, token: str | None = None) -> None:
        self._address, self._config, self._token = address, config, token
        self.admin = rbmq.Admin(address, config=config, token=token)
        try:
            self.admin.create_log(STATE_LOG, [STATE_TOPICS], until_done=True)
            self.admin.create_log(QUEUE_LOG, [QUEUE_TOPICS], until_done=True)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.admin.close()

    def publisher(self, name: str) -> rbmq.aio.Publisher:
        return rbmq.aio.Publisher(self._address, config=self._config, token=self._token, name=name)

    def reader(
        self,
        *patterns: str,
        consumer: str | None = None,
        start: Literal["earliest"] | None = None,
        end: Literal["latest"] | None = None,
    ) -> rbmq.aio.Subscriber:
        return rbmq.aio.Subscriber(
            self._address,
            *patterns,
            log=STATE_LOG,
            consumer=consumer,
            start=start,
            end=end,
            config=self._config,
            token=self._token,
            name=consumer,
        )

    def worker(self) -> rbmq.aio.Worker:
        return rbmq.aio.Worker(
            self._address,
            QUEUE_TOPICS,
            log=QUEUE_LOG,
            group="webhooks",
            ordered=True,
            max_attempts=1_000_000,  # A job's age ends its retries, and not their number.
            config=self._config,
            token=self._token,
        )


async def through_outages(what: str, attempt: Callable[[], Awaitable[object]]) -> None:
    """Repeats the attempt until RBMQ lets it finish."""
    pause = 0.25
    while True:
        try:
            await attempt()
            return
        except OUTAGE as error:
            _log.warning("%s has to wait: %s", what, error)
        await asyncio.sleep(pause)
        pause = min(2 * pause, 10)
