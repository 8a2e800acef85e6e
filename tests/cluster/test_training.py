"""Real MPI jobs, on the CPU and with NCCL, against one device."""

import contextlib
from functools import partial

import numpy as np
import pytest

import mirrored
from mirrored import tree
from tests.cluster import scripts
from tests.cluster.jobs import launch
from tests.helpers import replicas


def assert_close(actual, expected, tolerance=1e-5):
    assert tree.form(actual) == tree.form(expected)
    for found, wanted in zip(tree.flatten(actual), tree.flatten(expected), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.parametrize(
    ("backend", "workers"),
    [("cpu", 2), ("cpu", 3), *(pytest.param("gpu", n, marks=pytest.mark.gpu) for n in (2, 3))],
)
def test_workers_do_what_one_device_does(backend, workers, tmp_path, subtests):
    (folder := tmp_path / "job").mkdir()
    job = launch(workers, scripts.everything, folder=folder, backend=backend)
    with subtests.test("the job"):  # what it did before a failure is still worth comparing
        assert (job.status, len(job.results)) == (0, workers)
    results = {name: [own[name] for own in job.results] for name in min(job.results, key=len)}
    for name, script in scripts.ALIKE.items():
        with subtests.test(name), contextlib.chdir(tmp_path):
            mirrored.utils.set_random_seed(0)
            assert_close(results[name][0], script(replicas(backend)))
            for other in results[name][1:]:
                assert_close(other, results[name][0], tolerance=0)
    checks = {
        "options": partial(check_options, backend=backend),
        "arrays": check_arrays,
        "disagreements": check_disagreements,
        "rows_read": check_rows_read,
        "separate_fits": check_separate_fits,
        "files": lambda _: check_files(folder, workers),
    }
    for name, check in checks.items():
        with subtests.test(name):
            check(results[name])


def check_options(results, backend):
    devices = replicas(backend, len(results)).devices
    assert_close(results[0]["apart"], scripts.options(partial(mirrored.MirroredStrategy, devices))["apart"])
    for dtype, precision in ("bfloat16", 2**-8), ("float16", 2**-11):
        assert 0 < np.abs(results[0][dtype] - results[0][None]).max() < 0.05 * precision  # times the rate
    for other in results[1:]:
        assert_close(list(other.values()), list(results[0].values()), tolerance=0)


def check_arrays(results):
    given, workers = np.arange(6).reshape(2, 3).T, len(results)
    total = given * sum(range(workers + 1))
    for rank, own in enumerate(results):
        assert_close(own["sums"], [total.astype(dtype) for dtype in ("float32", "float16", "int16")], tolerance=0)
        assert_close(own["copy"], given, tolerance=0)
        assert_close(own["on the device"], total, tolerance=0)
        assert own["number"] == workers**2 / 2
        assert own["names"] == (rank, workers, workers, rank == 0)


def check_disagreements(results):
    for errors, steps in results:
        assert {cause: error for cause, error in errors.items() if cause not in error} == {}
        assert f"49 on worker {len(results) - 1}" in errors["the number of rows"]
        assert steps == [0, 0, 0]


def check_rows_read(results):
    assert sorted(row for rows, _ in results for row in rows) == sorted([*range(48)] * 2)
    assert [len(warned) for _, warned in results] == [1] + [0] * (len(results) - 1)
    assert "do not shard" in results[0][1][0]


def check_separate_fits(results):
    assert results == [[(scripts.__file__, True)] * (rank == 1) for rank in range(len(results))]


def check_files(folder, workers):
    written = {path.name for path in (folder / "worker-0").iterdir()}
    assert written == {"best", "log", "board", "trace.json", "last.weights.h5"}
    assert len((folder / "worker-0/log").read_text().splitlines()) == 3
    assert "all_reduce" in (folder / "worker-0/trace.json").read_text()
    assert all(word in (folder / "printed-0").read_text() for word in ("Epoch 2/2", "saved", "params"))
    for rank in range(1, workers):
        assert not list((folder / f"worker-{rank}").iterdir())
        assert not (folder / f"printed-{rank}").read_text()


def test_workers_keep_shards_that_any_of_them_can_read(backend, tmp_path):
    (folder := tmp_path / "job").mkdir()
    job = launch(3, scripts.sharded_workers, folder=folder, backend=backend)
    assert job.status == 0
    assert [is_sharded for is_sharded, *_ in job.results] == [True] * 3
    for *_, new, (usual, shuffled), (held, is_chiefs) in job.results:
        assert new == ([True, True], job.results[0][2][1])
        np.testing.assert_equal(shuffled, usual)
        assert held < 0.02
        assert is_chiefs == [True] * 3
    assert_close(job.results[0][1], scripts.sharded(lambda **_: replicas(backend), tmp_path)[1])


def test_workers_exchange_gradients_only_when_an_update_is_due(backend, tmp_path):
    (folder := tmp_path / "job").mkdir()
    job = launch(3, scripts.accumulating_workers, folder=folder, backend=backend)
    assert job.status == 0
    wanted = scripts.accumulating(lambda: replicas(backend), tmp_path)[1]
    whole, sharded, outgrown = zip(*job.results, strict=True)
    for results in whole, sharded:
        assert [exchanged for exchanged, _ in results] == [[False, False, True] * 2 + [False, False]] * 3
        assert_close(results[-1][1], wanted)
    held, weights = outgrown[0]
    assert held[0] > 1.5 * max(held[1:])
    assert_close(weights, scripts.outgrowing(replicas("cpu"))[1])
