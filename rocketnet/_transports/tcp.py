"""TCP, with TLS if the config has that table."""

import socket

from rocketnet import _tls as tls
from rocketnet._address import Address
from rocketnet._config import Config
from rocketnet._core.deadline import Deadline
from rocketnet._core.endpoint import Endpoint
from rocketnet._core.link import Link
from rocketnet._resolver import Place, choose_to_listen, resolve
from rocketnet._transports.ip import PROBE_TIME, greet, try_each


def connect(address: Address, config: Config, deadline: Deadline) -> Link:
    context = config.tls and tls.client_context(config.tls)

    def attempt(place: Place, timeout: float | None) -> Link:
        with socket.socket(place.family, socket.SOCK_STREAM) as connection:
            connection.settimeout(timeout)
            connection.connect(place.sockaddr)
            # A free port in the kernel's own range can be given to the very socket that dials it.
            if connection.getsockname() == connection.getpeername():
                raise ConnectionRefusedError
            endpoint = Endpoint.of_socket(connection, "tcp")
        if context:
            context.secure(endpoint, tls.name_to_verify(address.host))
        return greet(endpoint, config, deadline.left())

    return try_each(address, resolve(address), deadline, attempt)


def listen(address: Address, config: Config) -> tuple[Endpoint, Address]:
    context = config.tls and tls.server_context(config.tls)
    place = choose_to_listen(resolve(address))
    listening = socket.create_server(
        place.sockaddr,
        family=place.family,
        backlog=socket.SOMAXCONN,
        dualstack_ipv6=place.ip == "::",
    )
    bound = Address(None, *listening.getsockname()[:2])
    endpoint = Endpoint.of_socket(listening, "tcp")
    if context:
        context.secure(endpoint, None)
    return endpoint, bound


def is_listening(address: Address) -> bool:
    try:
        socket.create_connection((address.host, address.port), PROBE_TIME).close()
    except OSError:
        return False
    return True
