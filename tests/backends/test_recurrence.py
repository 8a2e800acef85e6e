"""The kernels of recurrences against their scans in NumPy: in the emulator, on a card, and on fake cards."""

import numpy as np
import pytest

import mirrored
from mirrored import config, layers
from mirrored.backends.numpy import backend as numpy_backend
from mirrored.graph.cells import Lstm
from mirrored.runtime.function import Function
from tests.backends.recurrence_cases import OPS, OTHERS, SMALL, Recurrences, launches_of, plan_as_on
from tests.backends.test_cuda_kernels import assert_close
from tests.emulator import COMPILER, Emulator
from tests.helpers import compiled


def emulated(function, arrays, emulator):
    usual = numpy_backend.bind
    with pytest.MonkeyPatch.context() as patch:
        plan_as_on(emulator.capability, patch)
        patch.setattr(numpy_backend, "bind", lambda i, *rest: (emulator.bind if i.op in OPS else usual)(i, *rest))
        return compiled(function, *arrays)


SLOW = [*((case, (9, 0)) for case in OTHERS), (SMALL[0], (7, 5)), (Recurrences(Lstm, 128, "bfloat16"), (8, 6))]


@pytest.mark.skipif(not COMPILER, reason="it needs g++")
@pytest.mark.parametrize(
    ("case", "capability"),
    [*((case, (9, 0)) for case in SMALL), *(pytest.param(*each, marks=pytest.mark.kernels) for each in SLOW)],
    ids=str,
)
def test_the_emulated_kernels_match_the_scans(case, capability, rng, tmp_path):
    arrays, emulator = case.operands(rng), Emulator(tmp_path, capability)
    for function in (case.with_gradients, case.forward):
        assert_close(emulated(function, arrays, emulator), compiled(function, *arrays))
    assert emulator.launched == OPS


@pytest.mark.gpu
@pytest.mark.parametrize("case", SMALL + OTHERS, ids=str)
def test_the_kernels_match_the_scans(case, rng):
    arrays = case.operands(rng)
    assert_close(compiled(case.with_gradients, *arrays, backend="gpu"), compiled(case.with_gradients, *arrays))


@pytest.mark.gpu
def test_tf32_is_as_close_as_float16(rng):
    case = Recurrences(Lstm, 100, "float32")
    arrays = case.operands(rng)
    config.set_tf32(True)
    found, wanted = (compiled(case.with_gradients, *arrays, backend=backend) for backend in ("gpu", "cpu"))
    assert_close(*([y.astype("float16") for y in results] for results in (found, wanted)))


@pytest.mark.gpu
def test_more_clusters_than_a_slice_can_hold_take_turns_and_repeat(rng):
    case = Recurrences(Lstm, 256, "float16", batch=70, length=12, count=2)
    arrays = case.operands(rng)
    function = Function(lambda data: case.with_gradients(*data), (mirrored.device("gpu").split(4)[-1],))
    first, second = function(arrays), function(arrays)
    assert_close(first, compiled(case.with_gradients, *arrays))
    assert all(map(np.array_equal, first, second))


def test_two_recurrences_share_each_launch_and_the_batch_compiles_nothing():
    few, many = (launches_of(SMALL[0]._replace(batch=batch, length=batch)) for batch in (3, 20))
    assert [(launch.name, launch.grid) for launch in many] == [("recurrence", (12, 2)), ("recurrence_grad", (12, 2))]
    assert len({launch.source for launch in few + many}) == 2


@pytest.mark.parametrize(
    ("units", "dtype", "capability"),
    [
        (1024, "float16", (9, 0)),
        (256, "float16", (8, 0)),
        (8, "float64", (9, 0)),
        (8, "float32", (7, 5)),
        (8, "float16", (7, 0)),
    ],
)
def test_what_does_not_fit_is_a_scan(units, dtype, capability):
    assert not launches_of(Recurrences(Lstm, units, dtype, length=2), capability)


@pytest.mark.parametrize(
    ("case", "capability"),
    [(SMALL[0], (9, 0)), *(pytest.param(SMALL[0], c, marks=pytest.mark.kernels) for c in ((7, 5), (8, 0), (12, 0)))],
    ids=str,
)
def test_the_kernels_compile(case, capability, tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings")
    from mirrored.backends.cuda import nvrtc

    monkeypatch.setenv("MIRRORED_CACHE", str(tmp_path))
    launches = launches_of(case, capability)
    binaries = nvrtc.compile_all([launch.source for launch in launches], capability)
    assert {launch.name for launch in launches if launch.name.encode() in binaries[launch.source]} == OPS


def test_fake_cards_give_the_cpus_answer_with_no_race(machine, rng):
    x, y = rng.integers(0, 5, (8, 3)), rng.normal(size=(8, 4))

    def trained(scope):
        mirrored.utils.set_random_seed(0)
        with scope:
            stack = [layers.Embedding(5, 2, mask_zero=True), layers.Bidirectional(layers.GRU(2))]
            model = mirrored.Sequential([mirrored.Input((3,), dtype="int32"), *stack])
            model.compile("sgd", "mse")
            model.fit(x, y, 6, verbose=0)  # the last batch leaves a card no row
            return model.get_weights()

    record = machine(3, computes=True)
    assert_close(trained(mirrored.MirroredStrategy()), trained(mirrored.device("cpu")))
    assert set(record.driver.names.values()) >= OPS
