from rocketnet._errors import Error

class Handle:
    @property
    def _inherited(self) -> bool: ...

def set_storage_error(kind: type[Error]) -> None: ...
