"""How a config lets a stream's window change."""

from rocketbufs._streams.reader import GROWS, SHRINKS
from rocketnet import Config
from rocketnet._core import has_buffer_size


def sizing_of(config: Config) -> int:
    """The sum of `GROWS` and `SHRINKS`, as far as they hold."""
    return GROWS * (not has_buffer_size(config)) + SHRINKS * (config.flow_control == "adaptive")
