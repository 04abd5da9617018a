"""The manual builds as a site, with no broken link and with every public name."""

import re
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.project.public import MEMBERS, NAMES


@pytest.mark.slow
def test_the_site_builds_and_its_reference_is_whole(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    reference = "".join(page.read_text() for page in tmp_path.glob("docs/api/*/index.html"))
    assert {*NAMES, *MEMBERS} <= {*re.findall(r'<h\d id="([\w.]+)"', reference)}
