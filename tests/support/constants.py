"""Other values for the product's timers and limits, where the real ones take too long to reach.

`constants` is a dict such as `{"rbmq.cli._pub.PATIENCE": 0.2}`. A name that does not exist is an
error, so a constant that moves cannot leave a test with the real value.
"""


def set_constants(monkeypatch, constants):
    """In this process, until the test ends."""
    for name, value in constants.items():
        monkeypatch.setattr(name, value)


def lines_that_set(constants):
    """For the start of another interpreter's program."""
    lines = []
    for name, value in constants.items():
        lines += [f"import {name.rpartition('.')[0]}", name, f"{name} = {value!r}"]
    return lines
