"""A plugin for tools/sanitize: each of pytest's processes checks which build it has imported."""

import importlib.machinery
import os
import sys
from pathlib import Path

import pytest

import rbmq
import rocketbufs
import rocketnet


def pytest_addoption(parser):
    parser.addoption("--sanitizer-symbol", help="what every native module must refer to")


def pytest_configure(config):
    home = os.environ["PYTHONPATH"].split(os.pathsep)[0]
    symbol = config.option.sanitizer_symbol.encode()
    packages = tuple(package.__name__ for package in (rocketnet, rocketbufs, rbmq))
    ours = [module for name, module in sys.modules.items() if name.startswith(packages)]
    native = [m for m in ours if isinstance(m.__loader__, importlib.machinery.ExtensionFileLoader)]
    wrong = [m.__file__ for m in ours if not m.__file__.startswith(home)]
    wrong += [m.__file__ for m in native if symbol not in Path(m.__file__).read_bytes()]
    if wrong or not native:
        raise pytest.UsageError(f"not the sanitized build: {wrong}")
