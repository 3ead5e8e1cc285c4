"""All that RDMA needs, from the module to the locked-memory limit, and the fix for each lack."""

import mmap
import os
from pathlib import Path
from types import ModuleType

from rbmq._wire.protocol import REPLY_BUFFER_SIZE
from rbmq.broker._settings import settings_of
from rbmq.cli._doctor import devices
from rbmq.cli._doctor.checkup import Checkup
from rocketbufs import Config
from rocketnet._core import (
    Address,
    fit_to_transport,
    import_verbs,
    locked_memory_limit,
    parse_address,
    rdma_addresses,
    resolve,
)

DEVICE_FILES = Path("/dev/infiniband")

_PER_CONNECTION = 384 << 10
_IN_A_CONTAINER = "in a container, pass /dev/infiniband in"
_RAISE_THE_LIMIT = (
    "run `ulimit -l unlimited`, after raising memlock in /etc/security/limits.conf; "
    "or set LimitMEMLOCK=infinity in the systemd unit; or lower buffer_size"
)


def examine_rdma(config: Config) -> Checkup:
    checkup = Checkup()
    verbs = _load(checkup)
    ports = _examine_ports(checkup)
    hosts = _find_hosts(checkup) if verbs and ports and _can_open(checkup, verbs) else []
    if _examine_locked_memory(checkup, config):
        # The least buffers: this process stands for two, each of which has a limit of its own.
        small = Config(buffer_size="4KiB", rdma=config.rdma)
        for host in hosts:
            fix = f"test the device with `rping -s -a {host}` and `rping -c -a {host} -C 1`"
            checkup.try_round_trip(f"rdma://{host}:0", small, fix)
    if hosts and "rdma" in (settings_of(config).transports or [config.transport]):
        _examine_listen(checkup, parse_address(settings_of(config).listen), hosts, ports)
    return checkup


def _load(checkup: Checkup) -> ModuleType | None:
    try:
        return import_verbs()
    except ModuleNotFoundError:
        checkup.built = False
        checkup.fault(
            "this installation was built without the RDMA headers",
            "install libibverbs-dev and librdmacm-dev, "
            "and then rocketbufs again, with pip's --force-reinstall --no-cache-dir",
        )
    except ImportError as error:
        checkup.fault(f"the module cannot load: {error}", "install libibverbs1 and librdmacm1")
    return None


def _examine_ports(checkup: Checkup) -> list[devices.Port]:
    ports = devices.find_ports()
    if not ports:
        checkup.fault(
            "the kernel has no RDMA device",
            "install rdma-core and load the card's driver; without a card, make a Soft-RoCE "
            "device with `rdma link add rxe0 type rxe netdev INTERFACE`",
        )
    for port in ports:
        checkup.note("device", str(port))
        if port.state in ("INIT", "ARMED"):
            checkup.fault(
                f"{port.name} waits for a subnet manager",
                "start opensm on one machine of the fabric, or the switch's own manager",
            )
        elif port.state != "ACTIVE":
            interface = next(iter(port.interfaces), "INTERFACE")
            checkup.fault(
                f"{port.name} is down", f"check its cable, and run `ip link set {interface} up`"
            )
    return ports


def _can_open(checkup: Checkup, verbs: ModuleType) -> bool:
    findings = len(checkup.findings)
    for pattern, module in [("uverbs*", "ib_uverbs"), ("rdma_cm", "rdma_ucm")]:
        files = list(DEVICE_FILES.glob(pattern))
        if not files:
            checkup.fault(
                f"{DEVICE_FILES / pattern} is missing",
                f"run `modprobe {module}`; {_IN_A_CONTAINER}",
            )
        elif not any(os.access(file, os.R_OK | os.W_OK) for file in files):
            checkup.fault(
                f"this user may not open {DEVICE_FILES / pattern}",
                "install rdma-core, whose udev rules allow it, or grant read and write access",
            )
    return len(checkup.findings) == findings and _has_fit_device(checkup, verbs)


def _has_fit_device(checkup: Checkup, verbs: ModuleType) -> bool:
    lacks = verbs.list_devices().values()
    if not lacks:
        checkup.fault("libibverbs has no driver for any device", "install ibverbs-providers")
    for lack in filter(None, lacks):
        checkup.fault(lack, 'switch the card to RoCE if it has that, or set transport = "tcp"')
    return not all(lacks)


def _find_hosts(checkup: Checkup) -> list[str]:
    hosts = rdma_addresses()
    if hosts:
        checkup.note("addresses", ", ".join(hosts))
    else:
        checkup.fault(
            "no RDMA device has an IPv4 address, and loopback does not count",
            "run `ip address add ADDRESS/PREFIX dev INTERFACE`; "
            "on InfiniBand, `modprobe ib_ipoib` makes the interface",
        )
    return hosts


def _examine_locked_memory(checkup: Checkup, config: Config) -> bool:
    """Returns whether there is enough for a client."""
    limit, size = locked_memory_limit(), fit_to_transport(config, "rdma").buffer_size
    if size != config.buffer_size:
        checkup.note("buffer_size", f"{_in_kib(size)}, because locked memory is scarce")
    # One buffer and one for replies, each of which is mapped twice and so counts twice.
    client = _PER_CONNECTION + 2 * (-(-size // mmap.PAGESIZE) * mmap.PAGESIZE + REPLY_BUFFER_SIZE)
    checkup.note(
        "locked memory",
        f"{'no limit' if limit is None else f'the limit is {_in_kib(limit)}'}; a client needs "
        f"{_in_kib(client)}, a broker {_in_kib(2 * client)} for one publisher and one subscriber",
    )
    if limit is not None and limit < 2 * client:
        who = (
            "a subscriber or a broker" if limit < client else "a broker, though enough for a client"
        )
        checkup.fault(f"the locked-memory limit is too low for {who}", _RAISE_THE_LIMIT)
    return limit is None or limit >= client


def _examine_listen(
    checkup: Checkup, listen: Address, hosts: list[str], ports: list[devices.Port]
) -> None:
    try:
        ips = {place.ip for place in resolve(listen)}
    except OSError:
        ips = set()
    served = {*hosts, "0.0.0.0", "::"}.union(*(port.addresses for port in ports))
    if not ips & served:
        checkup.fault(
            f"a broker here cannot listen on {listen}, which no RDMA device serves",
            f'set listen = "{hosts[0]}:{listen.port}" under [broker]; a client needs no change',
        )


def _in_kib(size: int) -> str:
    """The unit of `ulimit -l`."""
    return f"{size // 1024:,} KiB"
