"""A class that is declared to be outside the garbage collector is outside it.

Cython ignores `no_gc` on a subclass unless the `.pxd` of its base has it too. Making an instance
could then run a finalizer, and with it other threads, where the GIL is taken for a lock.
"""

import importlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
HAVE_GC = 1 << 14
DECLARATION = re.compile(r"^@cython\.no_gc\n(?:@.*\n)*cdef class (\w+)", re.MULTILINE)


def descendants(kind):
    for each in type.__subclasses__(kind):
        yield each
        yield from descendants(each)


def test_no_class_with_no_gc_is_tracked():
    declared = {
        (importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts)), name)
        for package in ("rocketnet", "rocketbufs", "rbmq")
        for path in (ROOT / package).rglob("*.pyx")
        for name in DECLARATION.findall(path.read_text())
    }
    # Internal classes are not attributes of their modules.
    flags = {(each.__module__, each.__name__): each.__flags__ for each in descendants(object)}
    assert "Job" in {name for _, name in declared}
    assert [name for module, name in declared if flags[module.__name__, name] & HAVE_GC] == []
