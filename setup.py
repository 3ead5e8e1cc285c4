"""Builds the C core as one shared library, and the Cython bindings that link to it."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

if sys.platform != "linux":
    sys.exit("RocketBufs runs on Linux only: it is built on epoll and memfd.")

CEXT = Path("cext")
BINDINGS = sorted(
    path for package in ("rocketnet", "rocketbufs", "rbmq") for path in Path(package).rglob("*.pyx")
)
CORES = len(os.sched_getaffinity(0))
HEADERS = sorted(str(path) for path in CEXT.rglob("*.h"))
FLAGS = ["-std=gnu11", "-O2", "-g1", "-Wall", "-Wextra", "-fno-strict-aliasing", "-fno-plt"]

# Named like an extension module so that setuptools builds and ships it; nothing imports it.
CORE_FILE = "librocketbufs" + sysconfig.get_config_var("EXT_SUFFIX")
CORE = Extension(
    "rocketnet.librocketbufs",
    sources=sorted(str(path) for files in ("*/*.c", "mq/*/*.c") for path in CEXT.glob(files)),
    depends=HEADERS,
    include_dirs=[str(CEXT)],
    define_macros=[("_GNU_SOURCE", None)],
    extra_compile_args=[*FLAGS, "-pthread", "-fno-semantic-interposition"],
    extra_link_args=["-pthread", "-Wl,-Bsymbolic-functions", f"-Wl,-soname,{CORE_FILE}"],
)


# Optional modules: the header that each needs, its own C, and its libraries.
OPTIONAL = {
    "rocketnet._openssl": ("openssl/ssl.h", "net/tls", ["ssl", "crypto"]),
    "rocketnet._verbs": ("rdma/rdma_cma.h", "net/rdma", ["rdmacm", "ibverbs"]),
}


def has_header(header: str) -> bool:
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))
    flags = shlex.split(f"{os.environ.get('CPPFLAGS', '')} {os.environ.get('CFLAGS', '')}")
    command = [*compiler, *flags, "-E", "-x", "c", "-"]
    source = f"#include <{header}>".encode()
    return subprocess.run(command, input=source, capture_output=True, check=False).returncode == 0


def binding(source: Path) -> Extension | None:
    name = ".".join(source.with_suffix("").parts)
    header, folder, libraries = OPTIONAL.get(name, (None, None, []))
    if header and not has_header(header):
        print(f"{name} is left out: <{header}> is not installed", file=sys.stderr)
        return None
    own_sources = sorted(CEXT.glob(f"{folder}/*.c")) if folder else []
    return Extension(
        name,
        sources=[str(path) for path in (source, *own_sources)],
        depends=HEADERS,
        include_dirs=[str(CEXT)],
        define_macros=[("_GNU_SOURCE", "1")],
        libraries=libraries,
        extra_compile_args=[*FLAGS, "-Wno-unused-parameter"],
        extra_link_args=[f"-Wl,-rpath,$ORIGIN/{os.path.relpath('rocketnet', source.parent)}"],
    )


class BuildExt(build_ext):
    """Builds the core first, and then all that links to it side by side."""

    def build_extensions(self) -> None:
        everything = self.extensions
        core = next(extension for extension in everything if extension.name == CORE.name)
        self.build_extension(core)
        self.extensions = [extension for extension in everything if extension is not core]
        for extension in self.extensions:
            extension.extra_objects = [self.get_ext_fullpath(core.name)]
        self.parallel = self.parallel or CORES
        super().build_extensions()
        self.extensions = everything


# Cython's worker processes may import this file.
if __name__ == "__main__":
    bindings = cythonize(
        list(filter(None, map(binding, BINDINGS))),
        nthreads=CORES,
        build_dir="build/cython",
        include_path=[".", str(CEXT)],
        compiler_directives={
            "language_level": 3,
            "binding": False,
            "embedsignature": True,
            "embedsignature.format": "clinic",
            "auto_pickle": False,
            "cdivision": True,
        },
        quiet=True,
    )
    setup(cmdclass={"build_ext": BuildExt}, ext_modules=[CORE, *bindings])
