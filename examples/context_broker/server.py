"""An NGSI v2 context broker that keeps its entities and notifications in RBMQ."""

import argparse
import asyncio
import contextlib
import logging
import os
import resource
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import rbmq
from examples.context_broker.allow_list import AllowList, place
from examples.context_broker.api.app import is_loopback
from examples.context_broker.connection import Connection
from examples.context_broker.service import RETRY_FOR, serving
from examples.launch import exit_after, load_config, own_address, parser_for, positive


def host_and_port(text: str) -> tuple[str, int | None]:
    try:
        return place(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def on_loopback(text: str) -> tuple[str, int]:
    host, port = host_and_port(text)
    if port is None or not is_loopback(host):
        raise argparse.ArgumentTypeError(
            "must be a loopback address and a port, because the context broker has no passwords"
        )
    return host, port


def own_broker(data_dir: str, config: rbmq.Config) -> rbmq.Broker:
    """It is the context broker's alone, whatever the config says of a real one."""
    own: dict[str, object] = {"data_dir": data_dir, "logs": {}, "users": {}}
    own |= {"metrics": None, "nats": None}
    own["resume_within"] = 0  # Its clients die with it, so none is worth waiting for.
    return rbmq.Broker(own_address(config), config=config.replace(broker=own))


async def serve(
    listener: socket.socket, connection: Connection, options: argparse.Namespace
) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    # The matcher shares these threads with name lookups, which can hang.
    loop.set_default_executor(ThreadPoolExecutor(64))
    async with serving(listener, connection, AllowList(options.allow), options.retry_for):
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stop.set)
        host, port = listener.getsockname()[:2]
        print(f"NGSI v2 at http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
        await stop.wait()


def main() -> bool:
    parser = parser_for("examples.context_broker.server", __doc__)
    where = parser.add_mutually_exclusive_group(required=True)
    where.add_argument("--data-dir", metavar="FOLDER", help="run RBMQ in this process, on FOLDER")
    where.add_argument("--broker", metavar="ADDRESS", help="use the RBMQ that runs at ADDRESS")
    parser.add_argument(
        "--listen",
        metavar="HOST:PORT",
        type=on_loopback,
        default="127.0.0.1:1026",
        help="on loopback (%(default)s)",
    )
    parser.add_argument(
        "--allow",
        metavar="HOST[:PORT]",
        type=host_and_port,
        action="append",
        default=[],
        help="let webhooks call this host; may be repeated (none)",
    )
    parser.add_argument(
        "--retry-for",
        metavar="SECONDS",
        type=positive,
        default=RETRY_FOR,
        help="how long a notification waits for a receiver that fails (%(default)s)",
    )
    options = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(name)s: %(message)s")
    # Each subscription may have a connection to its receiver.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    config = load_config(options.config)
    family = socket.AF_INET6 if ":" in options.listen[0] else socket.AF_INET
    # The port comes first, so that a second start fails before it takes over from the first.
    with (
        socket.create_server(options.listen, family=family) as listener,
        contextlib.ExitStack() as stack,
    ):
        address = (
            options.broker or stack.enter_context(own_broker(options.data_dir, config)).address
        )
        connection = Connection(address, config, os.environ.get("RBMQ_TOKEN") or None)
        stack.callback(connection.close)
        asyncio.run(serve(listener, connection, options))
    return True


if __name__ == "__main__":
    exit_after(main)
