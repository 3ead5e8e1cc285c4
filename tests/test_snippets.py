import re
import sys

import pytest

from tests.support.snippets import ROOT, examples_in, run_example

# The README's examples need a running broker, so test_first_program.py runs them.
PAGES = [
    str(page.relative_to(ROOT))
    for page in sorted(ROOT.glob("docs/*.md"))
    if "```python" in page.read_text(encoding="utf-8")
]
EXAMPLES = [
    # One that uses Spark starts a JVM of its own.
    pytest.param(code, id=f"{page}-{number}", marks=[pytest.mark.slow] * ("pyspark" in code))
    for page in PAGES
    for number, code in enumerate(examples_in(page), 1)
]


@pytest.mark.timeout(300)
@pytest.mark.parametrize("code", EXAMPLES)
def test_each_example_runs_and_prints_what_it_says(code, tmp_path):
    example = run_example(code, sys.executable, tmp_path)
    assert example.returncode == 0, example.stderr
    assert "Traceback" not in example.stderr
    # A comment after a call to print is a line of the output.
    for promised in re.findall(r"^ *print\(.*\) +# (.*)$", code, re.MULTILINE):
        assert promised in example.stdout.splitlines()
