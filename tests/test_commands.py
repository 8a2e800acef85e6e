import signal
import sys

import pytest

import mirrored
from mirrored.commands import main
from mirrored.devices import locks
from tests.devices.workloads import python, small_model
from tests.fake_driver import uuid_of

linux = pytest.mark.skipif(sys.platform != "linux", reason="claims need Linux")


def test_devices_lists_cards_links_and_holders(machine, capsys):
    record = machine(3)
    record.programs[1], record.nvlinks = [4_000_001], {(0, 2)}
    assert main(["devices"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert f"gpu:0 Test Card 9.0 1.0/1.0 {uuid_of(0)} free" in lines
    assert f"gpu:1 Test Card 9.0 1.0/1.0 {uuid_of(1)} in use by process 4000001" in lines
    assert "gpu:0 - host bridge NVLink" in lines
    assert not record.contexts


def test_summary_prints_a_file_or_one_line_of_error(tmp_path, capsys):
    model = small_model()
    model.save(tmp_path / "model.h5")
    with python("-m", "mirrored", "summary", tmp_path / "model.h5") as process:
        assert model.layers[-1].name in process.stdout.read()
    assert process.returncode == 0
    assert main(["summary", str(tmp_path / "missing.h5")]) == 1
    assert "missing.h5" in capsys.readouterr().err


@linux
def test_run_gives_a_command_free_cards_and_returns_its_status(machine, capfd):
    machine(3).programs[0] = [4_000_001]
    shell = ["sh", "-c", 'echo "$CUDA_VISIBLE_DEVICES $1"; exit 7', "sh", "$HOME; --gpus"]
    assert main(["run", "--gpus", "2", "--", *shell]) == 7
    assert capfd.readouterr().out == f"{uuid_of(1)},{uuid_of(2)} $HOME; --gpus\n"
    for arguments, complaint in [(["--gpus", "3", "--timeout", "0", "true"], "in use"), ([], "needs a command")]:
        assert main(["run", *arguments]) == 1
        assert complaint in capfd.readouterr().err


@linux
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_run_holds_its_card_for_as_long_as_the_command_lives(machine, number, status):
    machine(1)
    code = "import sys, tests.fake_driver, mirrored.commands as c; tests.fake_driver.install(1); sys.exit(c.main())"
    with python("-c", code, "run", "--", "sh", "-c", "sleep 0.2; echo started; exec sleep 60") as process:
        assert process.stdout.readline() == "started\n"
        assert locks.holder(mirrored.device(0)) == process.pid
        process.send_signal(number)
        assert process.communicate(timeout=20)[0] == ""  # which waits for the command's end of the pipe too
    assert process.returncode == status
    assert locks.holder(mirrored.device(0)) is None
