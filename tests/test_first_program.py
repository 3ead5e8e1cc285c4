"""The README's first program: a broker, a subscriber and a publisher, each in its own process."""

import contextlib
import subprocess
import sys

from tests.support.snippets import ROOT, examples_in, run_example
from tests.support.waiting import WAIT, background

README_ADDRESS = "127.0.0.1:7420"


@contextlib.contextmanager
def terminal(*arguments):
    """Runs Python with these arguments, and yields a function that reads the next line shown."""
    with subprocess.Popen(
        [sys.executable, "-u", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield lambda: background(process.stdout.readline).result(WAIT).rstrip("\n")
        finally:
            process.kill()


def test_the_subscriber_prints_what_the_readme_says(listen, tmp_path):
    subscriber, publisher = examples_in("README.md")
    assert README_ADDRESS in subscriber
    assert README_ADDRESS in publisher
    # Tests run in parallel, so this broker takes a free port in place of the default one.
    with terminal("-m", "rbmq", "broker", "--listen", listen) as broker_says:
        address = broker_says().removeprefix("listening on ")
        with terminal("-c", subscriber.replace(README_ADDRESS, address)) as subscriber_says:
            assert subscriber_says() == "waiting for flights"
            done = run_example(publisher.replace(README_ADDRESS, address), sys.executable, tmp_path)
            assert (done.returncode, done.stderr) == (0, "")
            readme = (ROOT / "README.md").read_text(encoding="utf-8")
            assert f"The subscriber prints `{subscriber_says()}`" in readme
