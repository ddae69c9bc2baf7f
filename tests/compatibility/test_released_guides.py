"""The programs in the last release's manual still print what its pages showed."""

import re
import sys

import pytest

from tests.harness.programs import run
from tests.harness.release import file_of

pytestmark = pytest.mark.integration

GUIDES = "cache dataset frameworks model moving resume tensor training weights"
PAGES = ["README.md", *(f"docs/guides/{name}.md" for name in GUIDES.split())]


@pytest.mark.parametrize("page", PAGES)
def test_a_page_of_the_last_release(daemon, tmp_path_factory, page):
    text = file_of("0.3.0", page)
    programs = re.findall(r"^```python\n(.*?)^```\s+```text\n(.*?)^```", text, re.M | re.S)
    assert len(programs) == text.count("```python") > 0
    for program, shown in programs:
        script = tmp_path_factory.mktemp("guide") / "program.py"
        script.write_text(program)
        assert run([sys.executable, script], daemon.env, cwd=script.parent) == shown
        daemon.wait_until_empty()
