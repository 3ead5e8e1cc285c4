"""Compiles and loads the C files of this folder, whose calls fail with -1 and errno."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rbmq._bench.processes import RunFailed


def library_of(name: str, *needs: str) -> str:
    """The path of the library made from `name`.c, which lasts as long as this process."""
    return os.path.join(_compile(name, *needs).name, f"{name}.so")


@functools.cache
def _compile(name: str, *needs: str) -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    compiler = shlex.split(os.environ.get("CC") or "gcc")
    flags = ["-O2", "-Wall", "-Wextra", "-shared", "-fPIC", "-pthread", "-o", f"{name}.so"]
    source = Path(__file__).resolve().with_name(f"{name}.c")
    try:
        subprocess.run([*compiler, *flags, source, *needs], cwd=folder.name, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise RunFailed(f"{name}.c did not compile ({error}); run `tools/setup bench`") from None
    return folder


def load(library: str, signatures: Mapping[str, tuple[Any, Any]]) -> ctypes.CDLL:
    """`signatures` has the type of each function's result, and those of its arguments."""
    c = ctypes.CDLL(library, use_errno=True)
    for name, (result, arguments) in signatures.items():
        function = getattr(c, name)
        function.restype, function.argtypes, function.errcheck = result, arguments, _check
    return c


def _check(result: object, *_: object) -> object:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
