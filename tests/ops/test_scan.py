import numpy as np
import pytest

import mirrored
from mirrored import GradientTape, Input, Sequential, Variable, layers, ops, random
from mirrored.ops.scan import fori_loop, scan
from tests.helpers import compiled, program_of


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_leaves_each_result_in_its_place(rng, reverse):
    a, b = rng.normal(size=(2, 5, 3)).astype("float32")

    def step(total, x):
        total = total + x["a"] * x["b"]
        return total, (total, None)

    last, (totals, nothing) = scan(step, np.zeros(3, "float32"), {"a": a, "b": b}, reverse=reverse)
    order = slice(None, None, -1 if reverse else 1)
    np.testing.assert_allclose(totals, np.cumsum((a * b)[order], 0)[order], atol=1e-6)
    np.testing.assert_allclose(last, np.sum(a * b, 0), atol=1e-6)
    assert nothing is None


def test_loops_without_sequences():
    last, powers = scan(lambda c, _: (c * 2, c), 1, length=4)
    assert (int(last), powers.numpy().tolist()) == (16, [1, 2, 4, 8])
    assert int(fori_loop(2, 5, lambda i, total: total * 10 + i, 0)) == 234
    assert int(fori_loop(3, 3, lambda i, total: total + 1, 7)) == 7


def decayed_gradient(x):
    with GradientTape() as tape:
        total, _ = scan(lambda c, step: (c / 2 + step * step, None), ops.zeros((len(x),)), ops.transpose(x))
    return tape.gradient(total, x)


def test_gradient_of_scan_on_replicas(backend, rng):
    x = rng.normal(size=(7, 4)).astype("float32")
    expected = 2 * x * [1 / 8, 1 / 4, 1 / 2, 1]
    np.testing.assert_allclose(compiled(decayed_gradient, x, backend=backend, count=3), expected, atol=1e-6)


def test_gradient_of_scan_writes_each_step_once():
    def written(length):
        program = program_of(decayed_gradient, np.zeros((4, length), "float32"))
        return sum(output.size for instruction in program.instructions for output in instruction.outputs)

    assert written(128) < 2.2 * written(64)


def test_a_long_loop_is_traced_as_often_as_a_short_one():
    def calls(length):
        seen = []
        compiled(lambda x: scan(lambda c, _: (seen.append(1) or c * x, None), x, length=length)[0], np.ones(2))
        return len(seen)

    assert calls(500) == calls(5) <= 2


def counts_its_calls(x):
    factors = iter(range(100))
    return scan(lambda c, step: (c + step * next(factors), None), x[0], x)[0]


def collects_in_a_list(x):
    seen = []
    scan(lambda c, step: (seen.append(c * step) or c + step, None), x[0], x)
    return ops.stack(seen)


def unpacks_its_list(x):
    seen = []
    scan(lambda c, step: (seen.append(c * step) or c + step, None), x[0], x[:3])
    first, second, third = seen
    return first + second + third


_KEPT = {}


def resets_its_counter_afterwards(x):
    def step(c, row):
        _KEPT["calls"] = _KEPT.get("calls", 0) + 1
        return c + row * _KEPT["calls"], None

    last = scan(step, x[0], x)[0]
    del _KEPT["calls"]
    return last


def forgets_its_first_value_afterwards(x):
    last = scan(lambda c, row: (c + row * _KEPT.setdefault("first", row * 2), None), x[0], x)[0]
    del _KEPT["first"]
    return last


def counts_two_steps_from_an_integer(x):
    factors = iter(range(100))
    return scan(lambda c, row: (c + ops.sum(row) * next(factors), None), 0, x[:2])[0]


def branches_on_a_constant(x):
    return scan(lambda c, t: (c + x[int(t)] if t % 2 else -c, c), x[0], ops.arange(len(x)))[1]


def starts_from_an_integer(x):
    return scan(lambda c, step: (c / 2 + ops.sum(step), c), 0, x, reverse=True)[1]


def changes_dtype_in_every_step(x):
    return scan(lambda c, step: (ops.cast(c + 1, "int32" if c.dtype == "float32" else "float32"), c), x[0], x)[1]


@pytest.mark.parametrize(
    "body",
    [
        counts_its_calls,
        collects_in_a_list,
        unpacks_its_list,
        resets_its_counter_afterwards,
        forgets_its_first_value_afterwards,
        counts_two_steps_from_an_integer,
        branches_on_a_constant,
        starts_from_an_integer,
        changes_dtype_in_every_step,
    ],
)
def test_python_that_needs_a_call_for_each_step_gets_it(body, rng):
    x = rng.normal(size=(9, 3)).astype("float32")
    np.testing.assert_allclose(compiled(body, x), body(ops.convert_to_tensor(x)), rtol=1e-6)


def test_a_body_assigns_variables_and_draws_new_numbers(backend):
    def run(unroll, count):
        total, generator = Variable(0.0), random.SeedGenerator(1)

        def step(c, _):
            noise = random.uniform(c.shape, seed=generator)
            total.assign_add(ops.sum(noise))
            return c + noise, noise

        x = np.zeros((5, 2), "float32")
        last = compiled(lambda x: scan(step, x, length=7, unroll=unroll)[0], x, backend=backend, count=count)
        return last, float(total)

    (last, total), (expected, expected_total) = run(1, 3), run(True, 1)
    np.testing.assert_allclose(last, expected, rtol=1e-6)
    assert total == pytest.approx(expected_total) == pytest.approx(last.sum())


def test_a_bad_index_in_any_step_is_reported(backend):
    def body(indices):
        table = ops.arange(5.0)
        return scan(lambda c, i: (c + ops.take(table, i), None), ops.zeros(len(indices)), ops.transpose(indices))[0]

    indices = np.ones((3, 50), "int32")
    assert compiled(body, indices, backend=backend, count=2).tolist() == [50] * 3
    indices[2, 17] = 9
    with pytest.raises(ValueError, match="Index 9 is out of range"):
        compiled(body, indices, backend=backend, count=2)


def test_second_derivatives_and_tables(rng):
    table, w = (Variable(rng.normal(size=shape), dtype="float64") for shape in [(6, 3), (3, 3)])

    def body(x, ids, unroll):
        def step(h, i):
            return ops.softmax(h @ w + ops.take(table, i, axis=0)), None

        with GradientTape() as outer:
            with GradientTape() as inner:
                y = scan(step, x, ops.transpose(ids), unroll=unroll)[0] ** 2
            first = inner.gradient(y, [x, w, table])
            penalty = sum(ops.sum(g * g) for g in first)
        return first + outer.gradient(penalty, [x, w, table])

    x, ids = rng.normal(size=(4, 3)), rng.integers(0, 6, (4, 5))
    found = compiled(lambda *data: body(*data, 1), x, ids, count=2)
    for a, b in zip(found, compiled(lambda *data: body(*data, True), x, ids), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-14)


def test_a_tape_that_is_open_around_a_body_sees_into_it(rng):
    def body(x):
        with GradientTape() as tape:
            return scan(lambda c, _: (c * x, tape.gradient(c * x, x)), x * 1, length=3)[1]

    x = rng.normal(size=4).astype("float32")
    np.testing.assert_allclose(compiled(body, x), [2 * x, 3 * x**2, 4 * x**3], rtol=1e-6)


def test_a_built_in_cells_activation_may_add_a_loss(rng):
    activation = layers.ActivityRegularization(l2=0.5)
    model = Sequential([Input((5, 2)), layers.SimpleRNN(3, activation=activation, return_sequences=True)])
    model.compile("sgd", "mse")
    x = rng.normal(size=(4, 5, 2))
    y = model.predict(x, verbose=0)
    assert model.evaluate(x, y, verbose=0) == pytest.approx(0.5 * np.sum(y**2) / len(x), rel=1e-5)


def test_a_carry_that_no_loss_needs_adds_no_nan():
    def body(x):
        with GradientTape() as tape:
            (y, _), _ = scan(lambda c, _: ((c[0] * 2, ops.sqrt(c[1] * x * 0)), None), (x, x), length=3)
        return tape.gradient(y, x)

    assert compiled(body, np.ones(2, "float32")).tolist() == [8, 8]


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (lambda: scan(lambda c, x: (c, x), 0), "one length"),
        (lambda: scan(lambda c, x: (c, x), 0, np.ones(3), length=4), "length=4"),
        (lambda: scan(lambda c, x: (c, x), 0, [np.ones(3), np.ones(2)]), "one length"),
        (lambda: scan(lambda c, x: (c, x), 0, np.ones(3), unroll=0), "unroll"),
        (lambda: scan(lambda c, x: (c + x, x), 0, np.ones((3, 2))), "keep its structure"),
        (lambda: scan(None, 0, np.ones(3)), "needs a function"),
        (lambda: fori_loop(0, 2.5, lambda i, v: v, 0), "integer bounds"),
    ],
)
def test_bad_loops_are_refused(loop, message):
    with pytest.raises((ValueError, TypeError), match=message):
        loop()


def test_a_loss_that_a_body_adds_counts_in_every_step():
    class Penalizing(mirrored.Layer):
        def call(self, x):
            penalty = ops.sum(x)
            return scan(lambda c, _: (self.add_loss(penalty) or c, None), x, length=5)[0]

    layer = Penalizing()
    assert compiled(lambda x: (layer(x), sum(layer.losses))[1], np.ones(2, "float32")) == 10
