"""Child processes that report to the harness and never outlive it."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, NamedTuple, NoReturn, TypeAlias

from rocketbufs import Error

Report: TypeAlias = Callable[[object], None]

_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)


class RunFailed(Error):
    """A run gave no figure that can be trusted."""


class Worker(NamedTuple):
    """A process that runs one function."""

    role: str
    pid: int
    reports: Connection


@contextlib.contextmanager
def uninterrupted() -> Iterator[Callable[[], object]]:
    """Put off Ctrl-C until the block ends. A child that is forked in it calls what it yields."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    unblock = partial(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
    try:
        yield unblock
    finally:
        unblock()


@contextlib.contextmanager
def child(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Run a program for the length of a `with` block."""
    parent = os.getpid()
    with contextlib.ExitStack() as stack:
        # Python ignores a KeyboardInterrupt that is raised in its handlers of a fork.
        with uninterrupted() as unblock:

            def prepare() -> None:
                _die_with(parent)
                unblock()

            process = stack.enter_context(
                subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    # Ctrl-C goes to the harness alone, which ends its children in order.
                    start_new_session=True,
                    preexec_fn=prepare,
                    **options,
                )
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
        yield process


def _die_with(parent: int) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    # No signal comes for a parent that died between the fork and that call.
    if os.getppid() != parent:
        os._exit(1)


@contextlib.contextmanager
def worker(
    role: str, job: Callable[[Report], None], environment: Mapping[str, str]
) -> Iterator[Worker]:
    """Run the picklable `job(report)` in a new process that imports what this one does."""
    if _nurseries:
        with _nurseries[-1].fork(role, job, environment) as forked:
            yield forked
    else:
        with _interpreter(role, job, environment) as started:
            yield started


@contextlib.contextmanager
def forking_workers() -> Iterator[None]:
    """Within this block, fork workers from idle interpreters, which have done their imports."""
    with contextlib.ExitStack() as stack:
        _nurseries.append(_Nursery(stack))
        stack.callback(_nurseries.pop)
        yield


class _Nursery:
    """One parent for each environment, since glibc reads its variables only at start-up."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._parents: dict[frozenset[tuple[str, str]], Worker] = {}

    @contextlib.contextmanager
    def fork(
        self, role: str, job: Callable[[Report], None], environment: Mapping[str, str]
    ) -> Iterator[Worker]:
        key = frozenset(environment.items())
        if key not in self._parents:
            self._parents[key] = self._stack.enter_context(_interpreter(role, None, environment))
        parent = self._parents[key]
        ours, theirs = Pipe()
        with ours, contextlib.ExitStack() as stack:
            with theirs, uninterrupted():
                pid = _order(parent, job, theirs)
                stack.callback(_order, parent, pid)
            yield Worker(role, pid, ours)


def _order(parent: Worker, order: object, reports: Connection | None = None) -> int:
    """Have a job forked or a process ended. Half an exchange would garble all later ones."""
    try:
        with uninterrupted():
            parent.reports.send(order)
            if reports:
                send_handle(parent.reports, reports.fileno(), parent.pid)
            return int(parent.reports.recv())
    except (EOFError, ConnectionError):
        raise RunFailed("the workers' parent died") from None


_nurseries: list[_Nursery] = []


@contextlib.contextmanager
def _interpreter(
    role: str, job: Callable[[Report], None] | None, environment: Mapping[str, str]
) -> Iterator[Worker]:
    ours, theirs = Pipe()
    command = [sys.executable, "-P", "-c", f"import {__name__} as p; p.work({theirs.fileno()})"]
    variables = {**os.environ, **environment, "PYTHONPATH": os.pathsep.join(sys.path)}
    with ours, theirs, child(command, pass_fds=[theirs.fileno()], env=variables) as process:
        theirs.close()
        ours.send(job)
        yield Worker(role, process.pid, ours)


def work(descriptor: int) -> None:
    """The main function of an interpreter. Given no job, it becomes a parent of workers."""
    harness = Connection(descriptor)
    if job := harness.recv():
        _do(job, harness)
    with contextlib.suppress(EOFError):
        while True:
            order = harness.recv()
            harness.send(_end(order) if isinstance(order, int) else _fork(order, harness))


def _fork(job: Callable[[Report], None], harness: Connection) -> int:
    parent = os.getpid()
    with Connection(recv_handle(harness)) as reports:
        if pid := os.fork():
            return pid
        try:
            _die_with(parent)
            harness.close()
            _do(job, reports)
        finally:
            os._exit(1)


def _end(pid: int) -> int:
    os.kill(pid, signal.SIGKILL)
    return os.waitpid(pid, 0)[1]


def _do(job: Callable[[Report], None], harness: Connection) -> NoReturn:
    try:
        job(harness.send)
    except Exception as error:
        harness.send(RunFailed(f"{type(error).__name__}: {error}"))
    # Staying until it is killed lets the harness take any exit for a crash.
    while True:
        signal.pause()


def collect(workers: Sequence[Worker], timeout: float = 60) -> list[Any]:
    """Wait for the next report of each worker, and fail as soon as one of them does."""
    deadline = time.monotonic() + timeout
    reports: dict[Worker, object] = {}
    while pending := [each for each in workers if each not in reports]:
        readable = wait([each.reports for each in pending], deadline - time.monotonic())
        if not readable:
            raise RunFailed(f"the {pending[0].role} did not finish within {timeout:.0f} s")
        reports |= {each: _read(each) for each in pending if each.reports in readable}
    return [reports[each] for each in workers]


def _read(source: Worker) -> object:
    try:
        report = source.reports.recv()
    except (EOFError, ConnectionError):
        raise RunFailed(f"the {source.role}'s process died") from None
    if isinstance(report, RunFailed):
        raise RunFailed(f"the {source.role} failed: {report}")
    return report


def cpu_seconds(pid: int) -> float:
    """User and system time of all a process's threads. /proc would round it to 10 ms."""
    clock = ctypes.c_int()
    if _libc.clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise RunFailed(f"process {pid} is gone")
    return time.clock_gettime(clock.value)
