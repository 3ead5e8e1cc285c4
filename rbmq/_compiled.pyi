from rbmq._filter import Compiled

class Filter:
    def __init__(self, compiled: Compiled) -> None: ...
