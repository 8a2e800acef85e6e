import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def test_the_quickstart_reads_digits(capsys):
    pytest.importorskip("sklearn")
    runpy.run_path(ROOT / "examples/quickstart.py")
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) >= 97


def test_ci_runs_the_readmes_test_command():
    assert (ROOT / ".ci/run").read_text().splitlines()[-1] in (ROOT / "README.md").read_text().splitlines()
