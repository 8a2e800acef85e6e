"""Whatever befalls one worker ends the whole job, and a backup takes it up again."""

import contextlib
import signal
import subprocess
import sys

import pytest

import mirrored
from mirrored.cluster import launchers
from tests.cluster import faulty, jobs
from tests.cluster.jobs import launch
from tests.cluster.test_training import assert_close


@pytest.mark.parametrize(
    ("fault", "moment", "words"),
    [
        ("raise", "3", ["in befall", "KeyError: 'a mistake'"]),
        ("raise", "between", ["in befall", "KeyError: 'a mistake'"]),
        ("exit", "3", ["in befall", "SystemExit"]),
        ("exit", "between", ["in befall", "SystemExit", "worker 1: at the end of the script"]),
        ("stall", "3", ["Timed out after 2 s of waiting for worker 1 after a step"]),
    ],
)
def test_a_fault_of_one_worker_ends_the_job(fault, moment, words, tmp_path):
    job = launch(3 if fault == "stall" else 2, faulty.train, fault, moment, folder=tmp_path)
    assert job.status != 0
    assert not job.results
    assert [word for word in words if word not in job.output] == []


def test_a_worker_that_never_starts_ends_the_job(tmp_path):
    job = launch(2, faulty.start_late, folder=tmp_path)
    assert job.status != 0
    assert "Timeout (0:00:01)" in job.output
    assert "wait_for_all_workers_to_start" in job.output


def test_the_chief_may_work_on_after_the_others(tmp_path):
    assert launch(2, faulty.finish_alone, 0, folder=tmp_path).status == 0


def test_the_chief_has_no_time_limit_at_the_end(tmp_path):
    assert launch(2, faulty.work_on_at_the_end, folder=tmp_path).status == 0


@pytest.mark.parametrize(
    ("worker", "moment", "words"),
    [
        (1, "script", "after 0.2 s of waiting for worker 1 at the end of the script"),
        (1, "atexit", "in befall"),
    ],
)
def test_a_worker_that_stalls_at_the_very_end_ends_the_job(worker, moment, words, tmp_path):
    job = launch(2, faulty.stall_at_the_end, worker, moment, folder=tmp_path)
    assert job.status != 0
    assert "Time" in job.output
    assert words in job.output


@pytest.mark.parametrize("script", [(faulty.train, "fail", "between"), (faulty.finish_alone, 3)])
def test_an_exit_that_is_a_failure_gives_the_job_its_status(script, tmp_path):
    job = launch(2, *script, folder=tmp_path)
    assert job.status == 3
    assert [word for word in ("Worker 1 ends the job", "faulty.py", "SystemExit: 3") if word not in job.output] == []


def test_a_job_resumes_on_any_number_of_workers(backend, tmp_path):
    killed = launch(2, faulty.resume, "SIGKILL", 7, folder=tmp_path, backend=backend)
    assert killed.status != 0
    stopped = launch(3, faulty.resume, "SIGTERM", 13, folder=tmp_path, backend=backend)
    assert stopped.status == 128 + signal.SIGTERM
    assert "SIGTERM: backed up" in stopped.output
    finished = launch(2, faulty.resume, folder=tmp_path, backend=backend)
    assert finished.status == 0
    assert [path.name for path in tmp_path.glob("disk-*/*")] == ["log.csv"]
    assert len((tmp_path / "disk-0/log.csv").read_text().splitlines()) == 5
    (tmp_path / "unbroken").mkdir()
    with contextlib.chdir(tmp_path / "unbroken"):
        weights, history, steps = faulty.resume()
    for result in finished.results:
        assert_close(result, (weights, history, steps[13:]))


def test_a_launcher_that_mpi_does_not_understand_is_refused(tmp_path):
    pytest.importorskip("mpi4py")
    variables = jobs.environment(tmp_path, SLURM_STEP_NUM_TASKS="4")
    done = subprocess.run(jobs.command(faulty.resume), cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode != 0
    assert "one of 4 that srun has started" in done.stderr
    assert "does not match" in done.stderr


@pytest.mark.parametrize(
    ("variables", "matching", "not_matching"),
    [
        ({"OMPI_COMM_WORLD_SIZE": "8", "SLURM_STEP_NUM_TASKS": "2"}, 8, 2),
        ({"PMIX_RANK": "3"}, 4, 1),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "2"}, 2, 1),
        ({"PMI_PORT": "node:1", "PMI_ID": "1"}, 2, 1),
        ({"LOCAL_RANK": "0", "WORLD_SIZE": "2"}, 2, 1),
        ({"SLURM_STEP_NUM_TASKS": "1", "PMI_SIZE": "1", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}, 2, 1),
        ({"SLURM_STEP_NUM_TASKS": "1", "PMI_PORT": "node:1", "PMI_ID": "0"}, 2, 0),
        ({"OMPI_COMM_WORLD_SIZE": "1", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "2"}, 1, 4),
    ],
)
def test_launchers_are_recognized(variables, matching, not_matching, monkeypatch):
    monkeypatch.setattr("os.environ", variables)
    assert launchers.detect().matches(matching)
    assert not launchers.detect().matches(not_matching)


def test_with_no_launcher_there_is_one_worker_and_no_mpi(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    strategy = mirrored.MultiWorkerMirroredStrategy(["cpu", "cpu"])
    assert (strategy.rank, strategy.num_workers, strategy.is_chief, len(strategy.devices)) == (0, 1, True, 1)
    assert strategy.all_reduce([2.0]) == strategy.broadcast(2.0) == [2.0]
    monkeypatch.setenv("SLURM_NTASKS", "4")
    with pytest.warns(UserWarning, match="granted 4 tasks"):
        mirrored.MultiWorkerMirroredStrategy()
    monkeypatch.setenv("PMI_SIZE", "4")
    with pytest.raises(ImportError, match="cluster"):
        mirrored.MultiWorkerMirroredStrategy()


def test_importing_loads_neither_mpi_nor_nccl():
    script = "import sys, mirrored; assert not {'mpi4py', 'nccl'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], env=jobs.environment("", PMI_SIZE="2"), check=True)


@pytest.mark.parametrize("timeout", [0, -1, None, "1", True, float("nan")])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(ValueError, match="`timeout`"):
        mirrored.MultiWorkerMirroredStrategy(timeout=timeout)
