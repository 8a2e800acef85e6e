"""The algorithms, `gradient_dtype`, the exchange of users' arrays, and `plan`."""

import numpy as np
import pytest

import mirrored
from mirrored import MirroredStrategy, layers, ops
from mirrored.compiler.check import check
from mirrored.compiler.costs import Costs
from mirrored.compiler.exchange import routes
from mirrored.compiler.program import HOST
from mirrored.devices import links
from mirrored.graph.tensor import Tensor
from mirrored.runtime.function import Function
from tests.devices.workloads import small_data, small_model
from tests.forms import FORMS, force
from tests.helpers import replicas
from tests.machines import build
from tests.test_promises import Subclassed, assert_close, assert_mirrored

ALGORITHMS = ["auto", "direct", "ring", "tree", "host"]


def strategy_on(backend, count, **options):
    return MirroredStrategy(replicas(backend, count).devices, **options)


def copies_in(program):
    return [instruction for instruction in program.instructions if instruction.op == "copy"]


def training_program(model):
    return next(iter(model._programs.function("train")._steps.values())).program


def wide_model(**options):
    mirrored.utils.set_random_seed(0)
    stack = [layers.Dense(401, "tanh"), layers.BatchNormalization(), layers.Dense(351, "tanh"), layers.Dense(3)]
    model = mirrored.Sequential([mirrored.Input((8,)), *stack])
    model.compile(mirrored.optimizers.SGD(0.001), "mse", **options)
    return model


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_users_arrays_are_summed_and_broadcast(backend, algorithm, rng):
    strategy = strategy_on(backend, 3, all_reduce=algorithm)
    for shape, dtype in [((), "int32"), ((0, 2), "float32"), ((301, 501), "float32"), ((70,), "float16")]:
        arrays = [rng.normal(size=shape).astype(dtype) for _ in range(3)]
        totals = strategy.all_reduce(arrays)
        assert {(total.dtype.name, total.shape, total.tobytes()) for total in totals} == {
            (dtype, shape, totals[0].tobytes())
        }
        np.testing.assert_allclose(totals[0], np.sum(arrays, 0, "float64").astype(dtype), atol=1e-6)
        np.testing.assert_array_equal(strategy.broadcast(arrays[0]), [arrays[0]] * 3)


@pytest.mark.parametrize(
    ("algorithm", "size", "copies", "pairs"),
    [
        ("direct", 256, 12, 6),
        ("direct", 1 << 18, 24, 6),
        ("ring", 256, 24, 4),
        ("tree", 256, 6, 3),
        ("host", 256, 16, 6),
    ],
)
def test_each_algorithm_makes_the_copies_that_it_should(algorithm, size, copies, pairs):
    function = Function(lambda x: ops.sum(x, 0), strategy_on("cpu", 4, all_reduce=algorithm)._placement)
    made = copies_in(function.step_for(Tensor((4, size), "float32")).program)
    assert len(made) == copies
    assert len({ends for i in made if len(ends := frozenset((i.inputs[0].replica, i.stream.replica))) > 1}) == pairs
    assert all((HOST in (i.inputs[0].slot, i.outputs[0].slot)) == (algorithm == "host") for i in made)


def test_routes_follow_the_links(machine):
    boards = mirrored.topology(build(machine, "two dual-GPU boards")[1])  # replicas 0 and 2 share one
    assert routes.route("tree", boards, 0) == [[(0, 1)], [(1, 3), (0, 2)]]
    assert routes.route("ring", boards, 0) == [[(0, 2)], [(2, 1)], [(1, 3)]]
    assert [routes.choose(boards, 1 << power) for power in (10, 20, 24)] == ["direct", "tree", "ring"]
    assert routes.choose(links.uniform("abcd", "NVLink"), 1 << 24) == "direct"


def test_the_options_follow_a_model_and_a_change_recompiles():
    def uses_host():
        model.fit(*small_data(), 8, verbose=0)
        return any(training_program(model).host_bytes)

    with strategy_on("cpu", 2, all_reduce="host") as strategy:
        model = small_model()
    assert repr(strategy) == "MirroredStrategy(['cpu', 'cpu'], all_reduce='host')"
    assert uses_host()
    with strategy_on("cpu", 2):
        assert not uses_host()
    assert not uses_host()


@pytest.mark.parametrize(("dtype", "algorithm"), [("float16", "auto"), ("bfloat16", "ring")])
def test_only_gradients_travel_in_half_precision(backend, dtype, algorithm, monkeypatch):
    force("reduced", monkeypatch)

    def trained(**options):
        with strategy_on(backend, 3, all_reduce=algorithm, **options):
            model = wide_model()
            start = model.get_weights()
            loss = model.train_on_batch(*small_data())
        return model, loss, [after - before for after, before in zip(model.get_weights(), start, strict=True)]

    (plain, loss, steps), (model, narrow_loss, narrow_steps) = trained(), trained(gradient_dtype=dtype)
    assert narrow_loss == pytest.approx(loss, rel=1e-6)
    for narrow, exact in zip(narrow_steps, steps, strict=True):
        share = 0.02 if exact.size >= 1024 else 0
        np.testing.assert_allclose(narrow, exact, atol=share * abs(exact).max() + 2**-22)  # weights near 1 are rounded
    assert model.plan(24).bytes_sent < 0.55 * plain.plan(24).bytes_sent
    assert_mirrored(model, 3)
    check(training_program(model), mirrored.topology(model._placement.devices))


def test_a_large_sum_that_is_no_gradient_keeps_its_precision(rng):
    x, total = rng.normal(size=(4, 4096)).astype("float32"), mirrored.Variable(np.zeros(4096, "float32"))
    placement = strategy_on("cpu", 2, gradient_dtype="float16")._placement
    Function(lambda x: [total.assign_add(ops.sum(x, 0))][:0], placement)(x)
    np.testing.assert_allclose(total.numpy(), x.sum(0), atol=1e-6)


def test_bad_arguments_are_refused():
    strategy = replicas("cpu", 2)
    for call, complaint in [
        (lambda: MirroredStrategy(["cpu"], all_reduce="gloo"), "'ring'"),
        (lambda: MirroredStrategy(["cpu"], gradient_dtype="int8"), "'bfloat16'"),
        (lambda: strategy.all_reduce([np.ones(2)]), "list of 2 arrays"),
        (lambda: strategy.all_reduce([np.ones(2), np.ones(3)]), "one shape"),
        (lambda: small_model().plan(8, "2xusb"), "4xpcie4"),
        (lambda: small_model().plan(0), "batch_size"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            call()


def test_plan_reports_what_fit_then_does(monkeypatch):
    monkeypatch.setattr(Costs, "bucket_bytes", 1 << 24)
    force("reduced", monkeypatch)
    with replicas("cpu", 4):
        model = wide_model()
    plan, gradient_bytes = model.plan(24), sum(4 * weight.numpy().size for weight in model.trainable_weights)
    assert 1.5 * gradient_bytes < plan.bytes_sent < 1.6 * gradient_bytes
    assert model.plan(24, "4xpcie4").bytes_sent == plan.bytes_sent
    assert model.plan(24, "1xnvlink").bytes_sent == 0
    assert len(str(model.plan(24, "8xnvlink")).splitlines()) == 9
    assert int(model.optimizer.iterations) == 0
    model.train_on_batch(*small_data())
    program = training_program(model)
    assert plan.bytes_per_device == program.bytes_held(0) > gradient_bytes
    assert plan.launches == sum(instruction.stream.replica == 0 for instruction in program.instructions)


def test_plan_finds_the_shapes_of_a_batch(rng):
    inputs = {"a": mirrored.Input((4,)), "b": mirrored.Input((), dtype="int32")}
    hidden = layers.Add()([inputs["a"], layers.Embedding(5, 4)(inputs["b"])])
    model = mirrored.Model(inputs, [layers.Dense(3, "softmax", name="kind")(hidden), layers.Dense(1, name="n")(hidden)])
    model.compile("adam", {"kind": mirrored.losses.SparseCategoricalCrossentropy(), "n": "mse"})
    assert model.plan(8, "2xpcie3").bytes_sent > 0
    model = Subclassed()
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="train_on_batch"):
        model.plan(8)
    model.train_on_batch(*small_data())
    assert model.plan(64).bytes_per_device > model.plan(8).bytes_per_device


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:The driver would not capture")
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("sliced", [False, True], ids=["4 replicas", "2 slices"])
@pytest.mark.parametrize("form", FORMS[:3])
def test_every_algorithm_keeps_the_replicas_equal_for_a_thousand_steps(algorithm, sliced, form, monkeypatch):
    force(form, monkeypatch)
    devices = mirrored.device("gpu").split(2) if sliced else replicas("gpu", 4).devices

    def trained(scope, epochs):
        with scope:
            model = wide_model()
            model.fit(*small_data(80), 8, epochs, verbose=0, shuffle=False)
        return model

    strategy = MirroredStrategy(devices, all_reduce=algorithm)
    assert_close(trained(strategy, 1).get_weights(), trained(mirrored.device("cpu"), 1).get_weights())
    model = trained(strategy, 100)
    assert int(model.optimizer.iterations) == 1000
    assert_mirrored(model, len(devices))
