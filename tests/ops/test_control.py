import numpy as np
import pytest

import mirrored
from mirrored import GradientTape, Variable, layers, ops
from mirrored.graph.control import switch
from tests.helpers import compiled, replicas


@pytest.fixture(params=["chosen by the host", "selected on the device"])
def _either_way(request, monkeypatch):
    if request.param == "chosen by the host":
        monkeypatch.setattr(switch, "_CHEAP_ELEMENTS", 0)
        monkeypatch.setattr(switch, "_CHEAP_OPS_PER_RESULT", 0)


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize(("value", "slope"), [(4, 0.25), (-3, -1), (0, -1)])
def test_a_branch_that_is_not_taken_gives_no_nan(backend, value, slope):
    def body(x):
        with GradientTape() as tape:
            y = ops.cond(ops.min(x) > 0, lambda: ops.sqrt(x), lambda: -x)
        return tape.gradient(y, x)

    assert compiled(body, np.full(5, value, "float32"), backend=backend, count=3).tolist() == [slope] * 5


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize(("index", "taken"), [(-4, 0), (0, 0), (1, 1), (2, 2), (7, 2)])
def test_only_the_chosen_branch_assigns_and_checks(backend, index, taken):
    counts = [Variable(0) for _ in range(3)]

    def branch(number):
        def run(x):
            counts[number].assign_add(1)
            return {"y": ops.take(ops.arange(3.0), x - index + (9 if number != taken else number)), "none": None}

        return run

    def body(x):
        return ops.switch(ops.max(x), [branch(n) for n in range(3)], x)

    result = compiled(body, np.full(4, index, "int32"), backend=backend, count=2)
    assert (result["y"].tolist(), result["none"]) == ([taken] * 4, None)
    assert [int(count) for count in counts] == [n == taken for n in range(3)]


def test_branches_agree_on_a_dtype():
    def body(x):
        return ops.cond(x[0] > 0, lambda: (ops.cast(x[0], "float16"), 1, x[0]), lambda: (0.5, 2.5, 3))

    found = compiled(body, -np.ones(2, "float32"))
    assert [(y.dtype.name, float(y)) for y in found] == [("float16", 0.5), ("float32", 2.5), ("float32", 3)]


def test_a_tensor_may_leave_a_branch_by_a_side_door():
    def body(x):
        kept = []
        y = ops.cond(x[0] > 0, lambda: kept.append(x * 2) or x, lambda: -x)
        return y + kept[0]

    assert compiled(body, np.array([-1, 3], "float32")).tolist() == [-1, 3]


def collatz(n):
    def step(n, steps):
        return ops.where(n == 1, 1, ops.where(n % 2 == 0, n // 2, 3 * n + 1)), steps + (n != 1)

    return ops.while_loop(lambda n, _: ops.any(n != 1), step, (n, ops.zeros_like(n)))[1]


@pytest.mark.parametrize("count", [1, 3, 6])
def test_a_loop_goes_on_for_the_rows_of_every_replica(backend, count):
    starts = np.array([1, 2, 6, 7, 27], "int32")
    assert compiled(collatz, starts, backend=backend, count=count).tolist() == [0, 1, 8, 16, 111]
    assert compiled(collatz, starts[:1].repeat(2), backend=backend, count=count).tolist() == [0, 0]
    assert collatz(ops.convert_to_tensor(starts)).tolist() == [0, 1, 8, 16, 111]


@pytest.mark.parametrize("run", [compiled, lambda body, x: body(ops.convert_to_tensor(x))])
def test_forms_of_loops(run):
    x, calls = np.array([3, 5], "int32"), Variable(0)

    def counted(values):
        calls.assign_add(1)
        return {"total": values["total"] + 0.5, "none": None}

    start = {"total": 0, "none": None}
    assert float(run(lambda x: ops.while_loop(lambda v: v["total"] < x[1], counted, start), x)["total"]) == 5
    assert int(calls) == 10
    assert int(run(lambda x: ops.while_loop(lambda i: True, lambda i: i + 2, 0, maximum_iterations=x[0]), x)) == 6
    assert int(run(lambda x: ops.while_loop(lambda i: True, lambda i: i + 2, x[0], maximum_iterations=0), x)) == 3
    assert int(run(lambda x: ops.fori_loop(x[0], x[1], lambda i, total: 10 * total + i, 0), x)) == 34


def test_a_bad_index_in_a_loop_changes_no_variable():
    total = Variable(0.0)

    def step(i):
        total.assign_add(ops.take(ops.ones(3), i))
        return i + 1

    with pytest.raises(ValueError, match="Index 4 is out of range"):
        compiled(lambda n: ops.while_loop(lambda i: i < n[0], step, 0), np.array([5], "int32"))
    assert float(total) == 0


def squared_until_large(x, limit):
    with GradientTape() as tape:
        y = ops.while_loop(lambda y: ops.max(y) < 100, lambda y: y * y, x, maximum_iterations=limit)
    return tape.gradient(y, x)


def test_gradient_of_a_loop_that_stops_by_itself(backend):
    x = np.array([0.5, 1, 2], "float32")
    found = compiled(lambda x: squared_until_large(x, 40), x, backend=backend, count=2)  # 40 would overflow
    np.testing.assert_allclose(found, 8 * x**7, rtol=1e-6)
    with pytest.raises(ValueError, match="maximum_iterations"):
        compiled(lambda x: squared_until_large(x, None), x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.cond(x > 0, lambda: x, lambda: x), "one value"),
        (lambda x: ops.cond(x[0] > 0, lambda: x, lambda: x[0]), "equal shapes"),
        (lambda x: ops.cond(x[0] > 0, lambda: x, lambda: None), "equal shapes"),
        (lambda x: ops.switch(x[0], [lambda: x]), "integer index"),
        (lambda x: ops.switch(0, []), "one or more functions"),
        (lambda x: ops.while_loop(lambda y: y > 0, lambda y: y, x), "one value"),
        (lambda x: ops.while_loop(lambda y: y[0] > 0, lambda y: y[1:], x), "keep its structure"),
        (lambda x: ops.while_loop(None, None, x), "two functions"),
        (lambda x: ops.while_loop(lambda y: y[0] > 0, lambda y: y, x, 2.5), "maximum_iterations"),
        (lambda x: mirrored.remat(x), "function or a layer"),
    ],
)
def test_bad_control_flow_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        compiled(call, np.ones(3, "float32"))


class Wrapped(mirrored.Model):
    def __init__(self, wrap):
        super().__init__()
        dense = layers.Dense(6, "tanh", activity_regularizer="l2")
        self.block = mirrored.Sequential([dense, layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(6)])
        self.head, self.wrap = layers.Dense(1), wrap

    def call(self, x, training=False):
        return self.head(self.wrap(self.block)(x, training=training))


def in_a_branch(block):
    return lambda x, **options: ops.cond(ops.max(x) < 1e9, lambda: block(x, **options), lambda: x)


@pytest.mark.parametrize("wrap", [mirrored.remat, in_a_branch])
@pytest.mark.parametrize("regularized", [False, True])
def test_wrapped_layers_train_as_they_do_alone(backend, rng, wrap, regularized):
    x, y = rng.normal(size=(20, 6)), rng.normal(size=(20, 1))

    def trained(wrap, strategy):
        mirrored.utils.set_random_seed(0)
        model = Wrapped(wrap)
        if not regularized:
            model.block.layers[0].activity_regularizer = None
        model.compile("sgd", "mse")
        with strategy:
            model.fit(x, y, batch_size=10, epochs=2, verbose=0)
        return model.get_weights()

    for found, expected in zip(trained(wrap, replicas(backend, 3)), trained(lambda f: f, replicas("cpu")), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_an_optimizer_in_a_branch_counts_only_the_steps_that_take_it(rng):
    w, optimizer = Variable(np.zeros((4, 4), "float32")), mirrored.optimizers.SGD(1.0, gradient_accumulation_steps=2)

    def update(x):
        with GradientTape() as tape:
            loss = ops.sum(x @ w)
        optimizer.apply([tape.gradient(loss, w)], [w])

    for value in (1, -1, 3, -1, 5):
        x = np.full((3, 4), value, "float32")
        compiled(lambda x: ops.cond(ops.min(x) > 0, lambda: update(x), lambda: None), x, count=2)
    np.testing.assert_array_equal(w, np.full((4, 4), -3 * (1 + 3) / 2))
