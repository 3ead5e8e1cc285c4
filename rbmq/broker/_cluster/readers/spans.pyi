from rbmq.broker._logs.log import Log

def check_span(
    log: Log, offset: int | None, time: int, until: int | None, reads_on: bool
) -> None: ...
