import os
import stat
import sys
import tempfile

import pytest

import mirrored
from mirrored import MirroredStrategy, claim_devices
from mirrored.devices import locks, nvml
from tests.devices.workloads import fitted, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="claims need Linux")

HOLDER = """
import sys, mirrored, tests.fake_driver
tests.fake_driver.install(4)
print("ready")
input()
print(*(gpu.index for gpu in mirrored.claim_devices(int(sys.argv[1]), timeout=20)))
input()
"""


@pytest.fixture
def holders():
    """Starts processes that claim so many cards each, at one moment. Returns them by the cards that they got."""
    started = []

    def start(*counts):
        new = [python("-c", HOLDER, count) for count in counts]
        started.extend(new)
        assert all(process.stdout.readline() == "ready\n" for process in new)
        for process in new:
            print(file=process.stdin, flush=True)
        return {tuple(map(int, process.stdout.readline().split())): process for process in new}

    yield start
    for process in started:
        process.kill()
        process.communicate()


def indices(devices):
    return [device.index for device in devices]


def test_rivals_get_different_cards_and_a_killed_one_frees_its_own(machine, holders):
    machine(4)
    held = holders(1, 2, 1)
    assert sorted(card for cards in held for card in cards) == [0, 1, 2, 3]
    cards, victim = next((cards, process) for cards, process in held.items() if len(cards) == 2)
    with pytest.raises(TimeoutError, match=f"gpu:{cards[0]} is claimed by process {victim.pid}"):
        claim_devices(timeout=0.15)
    with pytest.warns(UserWarning, match=f"gpu:{cards[0]} is claimed by process {victim.pid}"):
        MirroredStrategy([cards[0]])
    victim.kill()
    victim.wait()
    with pytest.raises(TimeoutError):
        claim_devices(3, timeout=0)
    assert not any(map(locks.is_ours, mirrored.list_devices("gpu")))
    with claim_devices(2, timeout=0) as claim:
        assert tuple(indices(claim)) == cards


@pytest.mark.filterwarnings("error")
def test_claimed_cards_are_the_visible_ones(machine):
    record = machine(4)
    with claim_devices(2, devices=[1, 2, 3]) as claim:
        assert indices(MirroredStrategy().devices) == indices(claim) == [1, 2]
        with claim_devices(timeout=0) as inner:
            assert indices(mirrored.list_devices("gpu")) == indices(inner) == [1]
            fitted()
        assert all(map(locks.is_ours, claim))
    assert len(mirrored.list_devices("gpu")) == 4
    assert not any(map(locks.is_ours, claim))
    assert record.contexts == {1}


def test_a_card_that_another_program_computes_on_is_not_free(machine, monkeypatch):
    record = machine(2)
    record.programs[0] = [4_000_001]
    with mirrored.device(1):
        fitted()
    with pytest.raises(TimeoutError, match="gpu:0 is in use by process 4000001; gpu:1 is free"):
        claim_devices(2, timeout=0)
    with pytest.warns(UserWarning, match="gpu:0 is in use"):
        MirroredStrategy()
    monkeypatch.setattr(nvml, "computing_processes", lambda gpu: [4_000_002])  # as a container sees itself
    with claim_devices(timeout=0) as claim:
        assert indices(claim) == [1]


def test_a_card_that_only_drives_a_display_is_free(machine):
    record = machine(2)
    record.programs[0], record.displays[1] = [4_000_001], [4_000_002]
    with claim_devices(timeout=0) as claim:
        assert indices(claim) == [1]


def test_linked_cards_are_preferred(machine):
    machine(4).nvlinks.add((1, 3))
    with claim_devices(2) as claim:
        assert indices(claim) == [1, 3]


def test_lock_files_are_open_to_all_users_and_never_followed(machine, tmp_path):
    machine(4)
    paths, private = [locks.path_of(gpu) for gpu in mirrored.list_devices("gpu")], tmp_path / "private"
    private.write_text("mine")
    private.chmod(0o600)
    before = private.stat()
    paths[0].symlink_to(private)
    paths[1].hardlink_to(private)
    os.mkfifo(paths[2])
    with pytest.raises(TimeoutError, match="gpu:0 has a lock file that cannot be used"):
        claim_devices(2, timeout=0)
    with claim_devices(timeout=0) as claim:
        assert indices(claim) == [3]
    assert stat.S_IMODE(paths[3].stat().st_mode) == 0o666
    assert (private.read_text(), private.stat().st_mode, private.stat().st_mtime_ns) == (
        "mine",
        before.st_mode,
        before.st_mtime_ns,
    )


@pytest.mark.filterwarnings("ignore:.*fork")
def test_claims_hold_between_users(machine, monkeypatch):
    if os.getuid():
        pytest.skip("only root can become another user")
    machine(1)
    gpu = mirrored.device(0)

    def another_user_can_claim():
        if not (pid := os.fork()):
            try:
                locks._counts.clear()
                os.setuid(65534)
                os._exit(0 if locks.acquire(gpu) else 1)
            finally:
                os._exit(2)
        return {0: True, 1: False}[os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])]

    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o1777)
        monkeypatch.setenv("MIRRORED_LOCKS", folder)
        with claim_devices():
            assert not another_user_can_claim()
        assert another_user_can_claim()


@pytest.mark.parametrize("arguments", [{"count": 3}, {"count": 0}, {"timeout": -1}, {"devices": ["cpu"]}])
def test_a_claim_that_could_never_succeed_is_refused(machine, arguments):
    machine(2)
    with pytest.raises(ValueError, match=r"claim|count|timeout"):
        claim_devices(**arguments)
