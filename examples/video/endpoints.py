"""Options for the two ends that face the public, which have TLS whatever the transport is."""

import argparse
import ssl


def place(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise argparse.ArgumentTypeError(f"expected HOST:PORT, not {text!r}")
    return host, int(port)


def add_server_options(parser: argparse.ArgumentParser, flag: str, purpose: str) -> None:
    parser.add_argument(
        flag,
        type=place,
        default="127.0.0.1:0",
        metavar="HOST:PORT",
        help=f"{purpose} (%(default)s)",
    )
    parser.add_argument("--cert", required=True, metavar="FILE", help=f"{purpose}, in PEM")
    parser.add_argument("--key", required=True, metavar="FILE")


def server_context(options: argparse.Namespace) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(options.cert, options.key)
    except OSError as error:
        raise OSError(f"cannot use {options.cert} and {options.key}: {error}") from None
    return context
