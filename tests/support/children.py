"""Runs a function of a test module as the script of a new interpreter.

The script holds the function's source and just the globals that it names, so a child starts
without pytest and exits as a user's program does. Its config is the file in ROCKETBUFS_CONFIG.
"""

import ast
import contextlib
import ctypes
import inspect
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading

from tests.support.waiting import WAIT, Calls

# Python 3.12 and later warn about each fork of a process that has threads.
OPTIONS = ["-X", "faulthandler", "-W", "ignore:This process:DeprecationWarning"]
# CPython 3.11 can fail to build a syntax tree while another thread builds one.
_PARSING = threading.Lock()


def say(value):
    """In a child: sends a literal to the test, which gets it from `Child.hear`."""
    os.write(1, f"{value!r}\n".encode())


def pause():
    """In a child: waits for `Child.resume`, or for the end of the test."""
    os.read(0, 1)


def hold_the_gil():
    """In a child: says so, and then is like `pause`, but lets no other Python thread run."""
    libc = ctypes.PyDLL(None)
    say("holding the GIL")
    libc.read(0, ctypes.create_string_buffer(1), 1)


def _names(code):
    yield from code.co_names
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _names(constant)


def _define(function, definitions):
    definitions[function.__name__] = textwrap.dedent(inspect.getsource(function))
    for name in _names(function.__code__):
        # Names that start with @ are pytest's, from its rewriting of asserts.
        if name in definitions or name not in function.__globals__ or name.startswith(("@", "__")):
            continue
        value = function.__globals__[name]
        if inspect.ismodule(value):
            definitions[name] = f"import {value.__name__} as {name}"
        elif not callable(value):
            definitions[name] = f"{name} = {value!r}"
        elif value.__module__ == function.__module__:
            _define(value, definitions)
        else:
            definitions[name] = f"from {value.__module__} import {value.__name__} as {name}"
    return definitions


def script(function, args):
    return "\n".join(
        [
            "import sys",
            # The child must import the same build of the project as the test does.
            f"sys.path[:] = {sys.path!r}",
            *reversed(_define(function, {}).values()),
            "if __name__ == '__main__':",
            f"    kept_until_exit = {function.__name__}(*{args!r})",
        ]
    )


class Child:
    def __init__(self, path, config):
        self._errors = path.with_suffix(".stderr")
        with self._errors.open("wb") as errors:
            self._process = subprocess.Popen(
                [sys.executable, *OPTIONS, path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                bufsize=0,
                env={**os.environ, "ROCKETBUFS_CONFIG": str(config)},
            )
        self.pid = self._process.pid
        self._lines = Calls()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self._process.stdout as lines:
            for line in lines:
                self._lines(line.decode())
        self._lines(None)

    @property
    def stderr(self):
        return self._errors.read_text(errors="replace")

    @property
    def running(self):
        return self._process.poll() is None

    def hear(self, limit=WAIT):
        line = self._lines.next(limit)
        assert line is not None, f"the child ended with {self.wait()}:\n{self.stderr}"
        with _PARSING:
            return ast.literal_eval(line)

    def resume(self):
        self._process.stdin.write(b"\n")

    def signal(self, number):
        self._process.send_signal(number)

    def freeze(self):
        self.signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def thaw(self):
        self.signal(signal.SIGCONT)

    def wait(self):
        return self._process.wait(WAIT)

    def ends_cleanly(self):
        status = self.wait()
        # RDMA has no loopback and no TLS, so a broker with users on it always warns of that.
        said = re.sub(r"other machines can reach rdma://.*\n", "", self.stderr)
        assert (status, said) == (0, ""), f"status {status}:\n{self.stderr}"

    def kill(self):
        self._process.kill()
        self.wait()
        self._process.stdin.close()


class Children(contextlib.ExitStack):
    def __init__(self, folder, config):
        super().__init__()
        self._folder = folder
        self._config = config
        self._count = 0

    def spawn(self, function, *args, config=None):
        self._count += 1
        path = self._folder / f"child_{self._count}_{function.__name__}.py"
        path.write_text(script(function, args), encoding="utf-8")
        child = Child(path, config or self._config)
        # pytest shows this with a failure.
        self.callback(lambda: sys.stderr.write(child.stderr))
        self.callback(child.kill)
        return child
