import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.examples.context_broker.support import ROOT
from tests.support.waiting import WAIT

FILIP = ROOT / "build/filip/bin/python"


@pytest.mark.slow
def test_filip_creates_queries_updates_and_subscribes(server, receiver, tmp_path):
    assert FILIP.exists(), "run `tools/setup slow`, which installs FiLiP"
    command = [FILIP, "-I", Path(__file__).with_name("filip_session.py"), server.url, receiver.url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = os.environ | {"no_proxy": "*"}
    with subprocess.Popen(command, cwd=tmp_path, env=env, **pipes) as session:
        assert session.stdout.readline() == "updated\n"
        _, notification = receiver.accepted.next()
        session.communicate(json.dumps(notification), timeout=WAIT)
    assert session.returncode == 0


@pytest.mark.slow
def test_the_demo_dims_the_lights_near_a_bright_sky(config):
    command = [sys.executable, "-m", "examples.context_broker", f"--config={config}"]
    demo = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert "Dimmed: stars25-100m, stars25-300m, stars25-450m, stars26-100m" in demo.stdout
