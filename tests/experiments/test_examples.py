import re
import runpy

import pytest

from tests.devices.workloads import ROOT


@pytest.fixture
def output_of(backend, capsys, monkeypatch):
    if backend == "cpu":
        monkeypatch.setenv("MIRRORED_DEVICES", "cpu")

    def run(name):
        runpy.run_path(ROOT / "examples" / name, run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_sweep_finds_a_good_rate(output_of):
    pytest.importorskip("sklearn")
    out = output_of("learning_rate_sweep.py")
    assert float(re.search(r"validation accuracy of ([\d.]+)%", out)[1]) > 85
    assert "4 jobs in" in out


def test_a_plain_job_gives_one_answer_in_a_scope_and_in_a_worker(output_of):
    found = re.findall(r"([\d.]+) in this process, ([\d.]+) in a worker", output_of("cupy_on_each_device.py"))
    assert found
    assert all(here == there and abs(float(here) - 256) < 2 for here, there in found)
