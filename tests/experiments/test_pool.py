"""Pools, with real worker processes."""

import ctypes
import io
import os
import re
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import CancelledError, wait
from pathlib import Path

import numpy as np
import pytest

import mirrored
from mirrored import config, experiments
from mirrored.devices import locks, memory
from mirrored.experiments import JobError, Pool, share
from mirrored.experiments.display import Display
from mirrored.experiments.job import Record
from tests import fake_driver
from tests.devices.workloads import eventually, fitted, python, small_data, small_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these look at /proc")


@pytest.fixture(scope="module")
def pool():
    with Pool(["cpu"] * 2) as pool:
        yield pool


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except OSError:
        return False


def meeting(folder, count):
    """A function that returns only when `count` jobs are inside it at once."""

    def meet():
        (folder / str(os.getpid())).touch()
        eventually(lambda: len(list(folder.iterdir())) >= count)
        return os.getpid()

    return meet


def test_jobs_run_side_by_side_and_the_rest_queue(pool, tmp_path):
    jobs = [pool.submit(meeting(tmp_path, 2)) for _ in range(5)]
    assert len({job.result(60) for job in jobs} - {os.getpid()}) == 2
    assert all(job.devices == (mirrored.device("cpu"),) and not job.is_alive() for job in jobs)
    assert min(jobs[0].finished, jobs[1].finished) <= min(job.started for job in jobs[2:]) <= time.time()
    timeline = pool.timeline()
    assert timeline.most_at_once == 2
    assert re.search(rf"{jobs[4].name} +cpu .* done +\|\.*#+\.*\|", str(timeline))
    assert list(pool.map(lambda a, b: a * b, range(3), range(3, 6))) == [0, 4, 10]
    pytest.importorskip("matplotlib")
    assert len(timeline.plot(tmp_path / "timeline.png").axes[0].patches) == len(timeline)
    assert (tmp_path / "timeline.png").read_bytes().startswith(b"\x89PNG")


def test_a_model_goes_there_and_comes_back_trained(pool):
    model, (x, y) = small_model(), small_data()

    def train(model, x):
        with mirrored.device("cpu"):
            model.fit(x, y, 8, shuffle=False, verbose=0)
        return model

    job = pool.submit(train, model, share(x))
    for got, wanted in zip(job.result(60).get_weights(), train(model, x).get_weights(), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-6)


def test_each_job_starts_with_fresh_settings(pool):
    def look_then_meddle():
        found = (config.current(), mirrored.mixed_precision.global_policy().name, mirrored.layers.Dense(1).name)
        found += (memory.budget_of(mirrored.device("cpu")).limit, os.environ.get("MEDDLED"))
        seed = mirrored.seeds.next_seed()
        config.set_tf32(False)
        mirrored.mixed_precision.set_global_policy("mixed_float16")
        mirrored.set_memory_limit(1000)
        mirrored.utils.set_random_seed(1)
        os.environ["MEDDLED"] = "yes"
        return os.getpid(), seed, found

    pids, seeds, found = zip(*(pool.submit(look_then_meddle).result(60) for _ in range(3)), strict=True)
    assert (len(set(pids)), len(set(seeds))) == (1, 3)
    assert set(found) == {(config.Settings(), "float32", "dense", None, None)}


def test_errors_come_back_with_their_tracebacks(pool):
    class AwkwardError(Exception):
        def __init__(self, first, second):
            super().__init__(first + second)

    def fail(error):
        raise error()

    for error, kind, text in [
        (lambda: KeyError("lost"), KeyError, "lost"),
        (lambda: AwkwardError("a", "b"), JobError, "AwkwardError: ab"),
        (lambda: SystemExit(3), JobError, "SystemExit: 3"),
    ]:
        with pytest.raises(kind, match=text) as caught:
            pool.submit(fail, error).result(60)
        assert "in fail\n    raise error()" in str(caught.value.__cause__)
    for job in (pool.submit(threading.Lock), pool.submit(print, threading.Lock())):
        with pytest.raises(TypeError, match="pickle"):
            job.result(60)


def test_a_crash_or_a_kill_costs_only_that_job(pool, tmp_path):
    def with_a_child():
        (tmp_path / "pid").write_text(f"{subprocess.Popen(['sleep', '60']).pid}\n")
        time.sleep(60)

    bystander = pool.submit(lambda: eventually((tmp_path / "over").exists))
    with pytest.raises(JobError, match="Segmentation fault"):
        pool.submit(ctypes.string_at, 0).result(60)
    victim, waiting, last = pool.submit(with_a_child), pool.submit(print), pool.submit(abs, -1)
    eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text().endswith("\n"))
    assert victim.is_alive()
    assert waiting.started is None
    waiting.kill()
    victim.kill()
    assert (victim.is_alive(), str(victim.exception())) == (False, "The job was killed.")
    with pytest.raises(CancelledError):
        waiting.result()
    eventually(lambda: not is_running(int((tmp_path / "pid").read_text())))
    assert last.result(60) == 1
    (tmp_path / "over").touch()
    assert bystander.result(60) is None
    assert {"crashed", "killed", "done"} <= {entry.outcome for entry in pool.timeline()}


def test_a_worker_whose_device_has_failed_is_replaced(pool):
    def break_the_device():
        mirrored.devices.discovery.synchronize = lambda: 1 / 0

    before = pool.submit(os.getpid).result(60)
    with pytest.raises(ZeroDivisionError):
        pool.submit(break_the_device).result(60)
    assert pool.submit(os.getpid).result(60) != before


@pytest.mark.parametrize("has_memfd", [True, False])
def test_shared_arrays_and_their_slices_are_not_copied(pool, rng, monkeypatch, has_memfd):
    if not has_memfd:
        monkeypatch.delattr(os, "memfd_create")
    x = rng.normal(size=(100, 6))
    data, labels, nothing = share((x.T.copy().T, np.arange(100), np.zeros((0, 2))))
    descriptor = data.base.descriptor
    file, name = os.fstat(descriptor).st_ino, os.readlink(f"/proc/self/fd/{descriptor}")
    assert not name.startswith("/dev/shm")

    def look(part):
        return part.copy(), part.flags.writeable, os.fstat(part.base.descriptor).st_ino, labels.sum(), nothing.shape

    got, *rest = pool.submit(look, data[90:10:-3, 1:]).result(60)
    np.testing.assert_array_equal(got, x[90:10:-3, 1:])
    assert rest == [False, file, 4950, (0, 2)]
    assert share(data) is data
    segment = weakref.ref(data.base)
    del data
    eventually(lambda: segment() is None)
    with pytest.raises(TypeError, match="Python objects"):
        share([None])


def test_lines_are_printed_whole_under_the_jobs_name(pool, capsys):
    def chatter():
        print("half", end="")
        print(" and half\n\r1%\r2%\rlast", end="")
        print("oh", file=sys.stderr)

    job = pool.submit(chatter)
    job.result(60)
    out, errors = capsys.readouterr()
    assert out == f"[{job.name} cpu] half and half\n[{job.name} cpu] last\n"
    assert re.fullmatch(rf"\[{job.name} cpu\] oh\n\[{job.name} cpu\] done after .*s \((\d+)/\1 jobs\)\n", errors)


def test_a_notebook_gets_one_line_for_all_jobs(monkeypatch):
    monkeypatch.setattr(sys, "stderr", type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})())
    monkeypatch.setattr(experiments.display, "_REDRAW_SECONDS", 0)
    display = Display(verbose=True)
    for worker in range(2):
        display.count("submitted")
        display.start(Record("train", (mirrored.device("cpu"),), worker, time.time()))
        display.write(worker, "stdout", f"\rold\r\x1b[1m{worker}0%")
    assert sys.stderr.getvalue().rpartition("\r")[2].strip() == "0/2 jobs | cpu 00% | cpu 10%"


SCRIPT = """
import os, time, numpy as np, mirrored
from tests.devices.workloads import small_data, small_model
data = mirrored.experiments.share(np.ones(1000))
def job():
    os.write(1, f"{os.getpid()} {data.sum()}\\n".encode())
    small_model().fit(*small_data(), verbose=1, callbacks=[Stall()])
class Stall(mirrored.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        time.sleep(0.3)
        print("\\nstalling", flush=True)
        sum(range(10**12))  # which never lets another thread run
with mirrored.experiments.Pool(["cpu"]) as pool:
    pool.submit(job), pool.submit(job)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_unguarded_script_on_a_terminal_leaves_no_worker_when_it_is_stopped(tmp_path, number):
    (tmp_path / "script.py").write_text(SCRIPT)
    screen, terminal = os.openpty()
    with python(tmp_path / "script.py", stderr=terminal) as script:
        try:
            worker = int(re.fullmatch(r"\[job-1 cpu\] (\d+) 1000.0\n", script.stdout.readline())[1])
            assert any("stalling" in line for line in script.stdout)
            assert re.search(rb"0/2 jobs\r\njob-1 cpu [\d.]+s  Epoch 1/1 +0%", os.read(screen, 1 << 16))
            script.send_signal(number)
            assert script.wait(20) == -number
        finally:
            script.kill()
            os.close(screen)
            os.close(terminal)
    eventually(lambda: not is_running(worker), 5)


def test_each_worker_sees_only_its_own_cards_and_threads(machine, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2,3,4,5")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(12))
    for name in [name for name in os.environ if name.endswith("_THREADS")]:
        monkeypatch.delenv(name)
    record, meet = machine(6), meeting(tmp_path_factory.mktemp("meeting"), 2)
    record.programs[1], record.nvlinks = [4_000_001], {(2, 4), (3, 5)}

    def job():
        theirs = fake_driver.install(6)
        with mirrored.claim_devices(2, timeout=0), mirrored.MirroredStrategy() as strategy:
            fitted()
        meet()
        return [device.name for device in strategy.devices], theirs.contexts, os.environ["OMP_NUM_THREADS"]

    with Pool(devices_per_job=2, jobs_per_device=2) as pool:
        assert all(map(locks.is_ours, pool.devices))
        jobs = [pool.submit(job) for _ in range(2)]
    assert [job.result() for job in jobs] == [(["gpu:0", "gpu:1"], cards, "3") for cards in ({2, 4}, {3, 5})]
    assert [[device.name for device in job.devices] for job in jobs] == [["gpu:1", "gpu:3"], ["gpu:2", "gpu:4"]]
    assert not any(map(locks.is_ours, pool.devices))
    assert not record.contexts


def test_jobs_can_share_a_slice_of_a_card(machine, tmp_path_factory):
    machine(2)
    meet = meeting(tmp_path_factory.mktemp("meeting"), 2)

    def job():
        theirs = fake_driver.install(2)
        meet()
        return fitted()._placement.devices[0].name, theirs.contexts

    with Pool(mirrored.device(1).split(4)[2:3], jobs_per_device=2) as pool:
        jobs = [pool.submit(job) for _ in range(2)]
    assert [job.result() for job in jobs] == [("gpu:0/3of4", {1})] * 2


def test_a_worker_that_cannot_start_fails_its_job(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with Pool(["cpu"]) as pool:
        jobs = [pool.submit(print) for _ in range(2)]
    assert not wait(jobs, 0).not_done
    assert all("could not start" in str(job.exception()) for job in jobs)
    with pytest.raises(RuntimeError, match="shut down"):
        pool.submit(print)


def test_a_forgotten_pool_finishes_its_jobs_and_gives_its_cards_back(machine):
    machine(1)
    job = Pool().submit(os.getpid)
    worker = job.result(60)
    eventually(lambda: not locks.is_ours(mirrored.device(0)))
    assert not is_running(worker)


@pytest.mark.parametrize(
    "arguments", [{"devices": []}, {"devices": ["cpu"] * 3, "devices_per_job": 2}, {"jobs_per_device": 0}]
)
def test_bad_pools_are_refused(arguments):
    with pytest.raises(ValueError, match="_per_"):
        Pool(**arguments)


@pytest.mark.gpu
def test_real_cards_train_and_run_cupy_and_outlive_a_fault(rng):
    pytest.importorskip("cupy")
    a = share(rng.normal(size=(32, 32)) + 20 * np.eye(32))

    def invert():
        import cupy

        return cupy.linalg.inv(cupy.asarray(a))

    def fault():
        import cupy

        cupy.RawKernel('extern "C" __global__ void stop() { asm("trap;"); }', "stop")((1,), (1,), ())

    def train():
        mirrored.utils.set_random_seed(3)
        config.set_tf32(False)
        return fitted(), mirrored.list_devices()[0].name

    with Pool(mirrored.device("gpu").split(2)) as pool:
        faulty, trained = pool.submit(fault), pool.submit(train)
        assert "CUDA" in str(faulty.exception(120))
        np.testing.assert_allclose(pool.submit(invert).result(120) @ a, np.eye(32), atol=1e-10)
    (model, name), (twin, _) = trained.result(), train()
    assert name == "gpu:0/2of2"
    for got, wanted in zip(model.get_weights(), twin.get_weights(), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)
