"""Brokers with a data directory, and what their logs hold."""

import rbmq
from tests.support.brokers import SMALL_BUFFER, Embedded
from tests.support.outages import restart
from tests.support.waiting import WAIT


def config_with_logs(make_config, data_dir, logs=None, *, buffer_size=SMALL_BUFFER, **broker):
    """`logs` maps names to settings. By default there is the log "t", which keeps t and t.>."""
    for name, settings in ({"t": {}} if logs is None else logs).items():
        settings = {"topics": [name, f"{name}.>"], **settings}
        broker.update({f"logs.{name}.{key}": value for key, value in settings.items()})
    return make_config(buffer_size=buffer_size, broker={"data_dir": str(data_dir), **broker})


class Logged(Embedded):
    def __init__(self, listen, config, own, data_dir):
        super().__init__(listen, config, own)
        self.data_dir = data_dir

    def restart(self, *clients, config=None):
        """Puts a new broker at the same address, and waits until `clients` are back."""
        restart(self, self._own, *clients, config=config)

    def admin(self):
        return self._own(rbmq.Admin(self.address, config=self.config, timeout=WAIT))

    def reader(self, *patterns, log="t", start="earliest", **options):
        return self.subscriber(*(patterns or [">"]), log=log, start=start, **options)
