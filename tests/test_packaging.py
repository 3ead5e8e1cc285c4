"""The two ways to install the project, each into an empty virtualenv. They need a package index."""

import fnmatch
import os
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest

from tests.support.snippets import ROOT, examples_in, run_example

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.xdist_group("packaging")]

WAYS = ["source", "wheel"]
PACKAGES = ["rocketnet", "rocketbufs", "rbmq", "spark_connector"]


def run(*command, cwd, env=None):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{command}:\n{done.stdout}{done.stderr}"
    return done.stdout


def unpacked_sdist(folder):
    """Made of the checkout's sources as they are now, with nothing that git ignores."""
    clone = folder / "clone"
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name)
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, cwd=clone)
    shutil.rmtree(clone)
    (sdist,) = folder.glob("*.tar.gz")
    run("tar", "-xf", sdist, cwd=folder)
    return folder / sdist.name.removesuffix(".tar.gz")


def without_rdma_headers(folder):
    """The environment of a machine that lacks them: each is hidden behind one that fails."""
    for header in ("rdma/rdma_cma.h", "infiniband/verbs.h"):
        (folder / header).parent.mkdir(parents=True)
        (folder / header).write_text("#error not installed\n")
    return os.environ | {"CPPFLAGS": f"-I{folder}"}


def install(requirement, folder, env=None):
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    run(
        sys.executable, "-m", "pip", "--python", python, "install", requirement, cwd=folder, env=env
    )


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The folder that holds the wheel, and a virtualenv for each of the ways."""
    folder = tmp_path_factory.mktemp("packaging")
    sources = unpacked_sdist(folder)
    install(sources, folder / "source", without_rdma_headers(folder / "hidden-headers"))
    # This finds the objects of that build, and so compiles only the module for RDMA.
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, cwd=sources)
    shutil.rmtree(sources)
    (wheel,) = folder.glob("*.whl")
    install(wheel, folder / "wheel")
    return folder


@pytest.mark.parametrize("way", WAYS)
def test_the_manuals_first_example_runs_outside_the_checkout(installed, way, tmp_path):
    code = examples_in("docs/rbmq.md")[0]
    example = run_example(code, installed / way / "bin" / "python", tmp_path)
    assert (example.returncode, example.stderr) == (0, "")


@pytest.mark.parametrize("way", WAYS)
def test_the_command_runs_without_any_extra(installed, way, tmp_path):
    assert "broker" in run(installed / way / "bin" / "rbmq", "--help", cwd=tmp_path)


def test_without_the_rdma_headers_shm_works_and_rdma_says_what_to_install(installed, tmp_path):
    code = """if True:
        import rbmq
        broker = rbmq.Broker("shm://127.0.0.1:0")
        with rbmq.Subscriber(broker.address, "t") as sub:
            rbmq.Publisher(broker.address).publish("t", "over shm")
            print(sub.receive(timeout=30).data)
        rbmq.Broker("rdma://127.0.0.1:0")
    """
    example = run_example(code, installed / "source" / "bin" / "python", tmp_path)
    assert example.stdout == "b'over shm'\n"
    assert "built without RDMA; install libibverbs-dev and librdmacm-dev" in example.stderr


def test_with_the_rdma_headers_the_wheel_has_the_module(installed, tmp_path):
    run(installed / "wheel" / "bin" / "python", "-c", "import rocketnet._verbs", cwd=tmp_path)


def test_the_wheel_holds_the_four_packages_with_their_types_and_nothing_else(installed):
    (wheel,) = installed.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == set(PACKAGES)
    # The core is a plain library; every other compiled file is a module, and has a stub.
    modules = [name for name in fnmatch.filter(names, "*.so") if "librocketbufs" not in name]
    stubs = [f"{name.split('.')[0]}.pyi" for name in modules]
    assert stubs
    assert {*stubs, *(f"{package}/py.typed" for package in PACKAGES)} <= set(names)
