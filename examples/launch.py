"""What the demos share: `--config`, an address of their own, and how they end."""

import argparse
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from rocketbufs import Config, Error


def parser_for(module: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    parser.add_argument(
        "--config",
        metavar="FILE",
        default=os.environ.get("ROCKETBUFS_CONFIG"),
        help="chooses the transport, among other things",
    )
    return parser


def load_config(path: str | None) -> Config:
    return Config.load(path) if path else Config()


def own_address(config: Config) -> str:
    """A free loopback port. RDMA has no loopback, so there it is where the config says."""
    if config.transport == "rdma":
        return str(config.broker.listen)
    return f"{config.transport}://127.0.0.1:0"


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def exit_after(main: Callable[[], bool]) -> NoReturn:
    """With 0 only if `main` returns True. Trouble that is not a bug takes one line."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(0 if main() else 1)
    except (Error, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
