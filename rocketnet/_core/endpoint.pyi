from socket import socket

from rocketnet._core.calls import Handle

class Endpoint(Handle):
    @staticmethod
    def of_socket(socket: socket, transport: str) -> Endpoint: ...
