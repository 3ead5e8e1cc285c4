"""What the layers above may use, besides the names of `rocketnet` itself.

Cython code also cimports from `acceptor`, `calls`, `endpoint`, `link` and `mailbox` in this folder.
"""

from rocketnet import _values as values
from rocketnet._address import DEFAULT_ADDRESS, TRANSPORTS, Address, parse_address, parse_addresses
from rocketnet._config import (
    ConfigLike,
    TlsSettings,
    add_table,
    find_tables_with,
    has_buffer_size,
    resolve_config,
)
from rocketnet._core import greenlets
from rocketnet._core.acceptor import Acceptor, spare_descriptors
from rocketnet._core.calls import Handle, set_storage_error
from rocketnet._core.deadline import Deadline
from rocketnet._core.dispatcher import Dispatcher, check_callback, run_callback
from rocketnet._core.doorbell import Doorbell
from rocketnet._core.endpoint import Endpoint
from rocketnet._core.lifetime import ABORTED, PATIENCE, Resource, Stage, is_failure
from rocketnet._core.link import IN, OUT, Link
from rocketnet._core.mailbox import Mailbox
from rocketnet._core.payload import BytesLike
from rocketnet._core.threads import Daemon
from rocketnet._errors import NoAnswer, SystemRefusal, Timeout, UsageError, is_vacant, may_pass
from rocketnet._locked_memory import fit_to_transport, locked_memory_limit
from rocketnet._rdma_devices import import_verbs, rdma_addresses
from rocketnet._resolver import choose_to_listen, resolve
from rocketnet._tables import Table
from rocketnet._text import UNSAFE, guard_logs, printable, quote, safe_line
from rocketnet._tls import TlsContext, client_context, import_openssl, portable, server_context

__all__ = [
    "ABORTED",
    "DEFAULT_ADDRESS",
    "IN",
    "OUT",
    "PATIENCE",
    "TRANSPORTS",
    "UNSAFE",
    "Acceptor",
    "Address",
    "BytesLike",
    "ConfigLike",
    "Daemon",
    "Deadline",
    "Dispatcher",
    "Doorbell",
    "Endpoint",
    "Handle",
    "Link",
    "Mailbox",
    "NoAnswer",
    "Resource",
    "Stage",
    "SystemRefusal",
    "Table",
    "Timeout",
    "TlsContext",
    "TlsSettings",
    "UsageError",
    "add_table",
    "check_callback",
    "choose_to_listen",
    "client_context",
    "find_tables_with",
    "fit_to_transport",
    "greenlets",
    "guard_logs",
    "has_buffer_size",
    "import_openssl",
    "import_verbs",
    "is_failure",
    "is_vacant",
    "locked_memory_limit",
    "may_pass",
    "parse_address",
    "parse_addresses",
    "portable",
    "printable",
    "quote",
    "rdma_addresses",
    "resolve",
    "resolve_config",
    "run_callback",
    "safe_line",
    "server_context",
    "set_storage_error",
    "spare_descriptors",
    "values",
]
