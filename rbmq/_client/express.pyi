from typing import final

from rbmq._client.receiving import Receiving

@final
class Express(Receiving):
    def __init__(self, main: Receiving) -> None: ...
