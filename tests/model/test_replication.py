"""spin searches every state of replication.pml, the model of a shard's copies."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

MODEL = Path(__file__).with_name("replication.pml")
RULES = re.findall(r"^#define (\w+) \d+ +/\*", MODEL.read_text(), re.MULTILINE)


def search(folder, **constants):
    """Returns the verifier's report. `spin -t -p -g` in the folder replays a violation."""
    assert shutil.which("spin"), "spin is not installed; `tools/setup slow` installs it"
    shutil.copy(MODEL, folder)
    for command in (
        ["spin", *(f"-D{name}={value}" for name, value in constants.items()), "-a", MODEL.name],
        ["gcc", "-O2", "-DSAFETY", "-DNOREDUCE", "-o", "pan", "pan.c"],
        ["./pan", "-n", "-w24", "-m100000"],
    ):
        # None of these is to run under a sanitizer.
        environment = os.environ | {"LD_PRELOAD": ""}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(900)
def test_no_order_of_events_loses_changes_or_shows_too_early(tmp_path):
    """That is about 19 million states, in 2 GB."""
    report = search(tmp_path, OFFSETS=2, EPOCHS=3)
    assert "errors: 0" in report, report
    assert not re.search("not completed|too small|out of memory", report), report


def test_every_rule_of_the_model_is_listed():
    assert set(RULES) == set(re.findall(r"rule\(([A-Z_]+)\)", MODEL.read_text()))


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_is_needed(tmp_path, rule):
    report = search(tmp_path, OFFSETS=1, EPOCHS=3, WITHOUT=rule)
    assert "pan:1: assertion violated" in report, report
