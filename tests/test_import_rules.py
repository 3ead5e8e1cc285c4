"""`tools/lint-imports` refuses what the layout forbids. `make lint` shows that the rest passes."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ["benchmarks", "examples", "spark_connector", "rbmq", "rocketbufs", "rocketnet"]
# A file, a line to add to it, and the module that the line must not reach.
FORBIDDEN = [
    ("rbmq/cli/_pub.py", "from rocketnet._config import Config", "rocketnet._config"),
    ("rbmq/cli/_sub.py", "import rocketbufs._segment", "rocketbufs._segment"),
    ("rbmq/_client/inbox.pxd", "from rocketbufs._producer cimport A", "rocketbufs._producer"),
    ("rbmq/_wire/rows.pyx", "from rbmq._client.stream cimport (\n    A,\n)", "rbmq._client.stream"),
    ("rocketnet/_core/link.pyi", "from rocketbufs import Segment", "rocketbufs"),
    ("spark_connector/_sink.py", "from rbmq._wire.encoding import a", "rbmq._wire.encoding"),
    ("spark_connector/_json.py", "import rbmq._connector.staging", "rbmq._connector.staging"),
    ("spark_connector/_match.py", "from rocketnet._core import Deadline", "rocketnet._core"),
    ("examples/pipeline.py", "import spark_connector._sink", "spark_connector._sink"),
]


def test_each_import_of_a_private_module_or_of_a_higher_layer_is_named(tmp_path):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for package in PACKAGES:
        built = shutil.ignore_patterns("*.so", "__pycache__")
        shutil.copytree(ROOT / package, tmp_path / package, ignore=built)
    for name, line, _ in FORBIDDEN:
        with (tmp_path / name).open("a") as file:
            file.write(f"{line}\n")

    command = [sys.executable, ROOT / "tools/lint-imports", tmp_path]
    linted = subprocess.run(command, capture_output=True, text=True, check=False)

    assert linted.returncode == 1
    report = " ".join(linted.stdout.split())
    for name, _, module in FORBIDDEN:
        importer = ".".join(Path(name).with_suffix("").parts)
        assert f"{importer} -> {module} (l." in report
