"""Where a broker that serves only its own starter listens."""

from rbmq.broker import Broker
from rbmq.broker._settings import settings_of
from rocketbufs import Config, TransportUnavailable
from rocketnet._core import parse_address, rdma_addresses


def own_broker(config: Config) -> Broker:
    """Its clients have no tokens, and RDMA has no loopback."""
    return Broker(own_address(config), config=config.replace(broker={"anonymous": True}))


def own_address(config: Config) -> str:
    """A free port on the config's transport alone: on loopback, unless that is RDMA."""
    if config.transport != "rdma":
        return f"{config.transport}://127.0.0.1:0"
    hosts = rdma_addresses()
    if not hosts:
        raise TransportUnavailable("no RDMA device has an IPv4 address; run `rbmq doctor`")
    preferred = parse_address(settings_of(config).listen).host
    return f"rdma://{preferred if preferred in hosts else hosts[0]}:0"
