"""For scripts that run on the last release too, and so can import nothing that it lacks."""

from pathlib import Path

import rocketbufs
from tests.support.children import say


def say_which_build():
    say(str(Path(rocketbufs.__file__).parents[1]))
