from typing import final

from rocketnet._core.endpoint import Endpoint

@final
class Context:
    @staticmethod
    def of_client(authorities: bytes | None) -> Context: ...
    @staticmethod
    def of_server(cert_path: str, key_path: str) -> Context: ...
    def secure(self, endpoint: Endpoint, host: bytes | None) -> None: ...
