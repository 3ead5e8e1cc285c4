import contextlib
import logging
import os
import pty
import resource
import signal
import subprocess
import sys
import tty

import pytest

import rbmq
import rbmq.cli
from tests.support.constants import lines_that_set
from tests.support.logs import Logged, config_with_logs
from tests.support.waiting import WAIT, background


class Command(subprocess.Popen):
    """A running `rbmq`, whose every wait has a limit."""

    def out_line(self):
        return background(self.stdout.readline).result(WAIT)

    def err_line(self):
        return background(self.stderr.readline).result(WAIT).decode()

    def finish(self, stdin=None):
        out, err = self.communicate(stdin, WAIT)
        assert b"Traceback" not in err
        return self.returncode, out, err.decode()


def command_after(lines):
    """The interpreter's arguments for a program that runs these lines, and then is the command."""
    if not lines:
        return ["-m", "rbmq"]
    return ["-c", "\n".join([*lines, "import rbmq.cli", "rbmq.cli.main()"])]


@pytest.fixture
def run(config, monkeypatch, capfdbinary):
    """`run(*arguments)` is like `start(*arguments).finish()`, but saves starting an interpreter."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["rbmq", *map(os.fsdecode, arguments)])
        with pytest.raises(SystemExit) as ending:
            rbmq.cli.main()
        out, err = capfdbinary.readouterr()
        return ending.value.code, out, err.decode()

    monkeypatch.setenv("ROCKETBUFS_CONFIG", str(config))
    # The command takes the process for its own, so what it may change is put back.
    with contextlib.ExitStack() as undo:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            undo.callback(signal.signal, number, signal.getsignal(number))
        files, log = resource.RLIMIT_NOFILE, logging.getLogger("rbmq")
        undo.callback(resource.setrlimit, files, resource.getrlimit(files))
        undo.callback(log.setLevel, log.level)
        yield run


@pytest.fixture
def start(config):
    """`start(*arguments)` starts the command; keywords replace its streams.

    `prelude` is Python that runs first. `constants` is as in tests/support/constants.py.
    """
    with contextlib.ExitStack() as stack:

        def start(*arguments, env=None, prelude="", constants=None, **streams):
            program = command_after([*prelude.splitlines(), *lines_that_set(constants or {})])
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            command = Command(
                [sys.executable, *program, *arguments],
                bufsize=0,
                env=os.environ | {"ROCKETBUFS_CONFIG": str(config)} | (env or {}),
                **pipes | streams,
            )
            stack.enter_context(command)
            stack.callback(command.kill)
            return command

        yield start


@pytest.fixture
def broker(own, listen, config, monkeypatch):
    """A broker that RBMQ_ADDRESS names."""
    broker = own(rbmq.Broker(listen, config=config))
    monkeypatch.setenv("RBMQ_ADDRESS", broker.address)
    return broker


@pytest.fixture
def logged(own, listen, make_config, tmp_path, monkeypatch):
    """A broker with the log "t", which RBMQ_ADDRESS names, and its clients."""
    folder = tmp_path / "data"
    logged = Logged(listen, config_with_logs(make_config, folder), own, folder)
    monkeypatch.setenv("RBMQ_ADDRESS", logged.address)
    return logged


@pytest.fixture
def restart(own, broker, config):
    """`restart()` closes the broker, and returns a new one at its address."""

    def restart():
        broker.close()
        return own(rbmq.Broker(broker.address, config=config))

    return restart


@pytest.fixture
def terminal():
    """The descriptor to write to, and a function that reads the next line shown."""
    screen, device = pty.openpty()
    tty.setraw(device)
    with open(screen, "rb", buffering=0) as shown:
        yield device, lambda: background(shown.readline).result(WAIT).decode()
        os.close(device)


@pytest.fixture
def publisher(own, broker, config):
    return own(rbmq.Publisher(broker.address, config=config))


@pytest.fixture
def subscriber(own, broker, config):
    return own(rbmq.Subscriber(broker.address, ">", config=config))
