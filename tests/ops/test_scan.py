import numpy as np
import pytest

from mirrored import GradientTape, ops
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

    assert written(40) < 2.2 * written(20)


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (lambda: scan(lambda c, x: (c, x), 0), "one length"),
        (lambda: scan(lambda c, x: (c, x), 0, np.ones(3), length=4), "length=4"),
        (lambda: scan(lambda c, x: (c, x), 0, [np.ones(3), np.ones(2)]), "one length"),
        (lambda: scan(lambda c, x: (c, x), 0, np.ones(3), unroll=0), "unroll"),
        (lambda: scan(lambda c, x: (c + x, x), 0, np.ones((3, 2))), "keep its structure"),
        (lambda: scan(None, 0, np.ones(3)), "needs a function"),
        (lambda: compiled(lambda n: fori_loop(0, n[0], lambda i, v: v, 0), np.ones(2, "int32")), "known while"),
    ],
)
def test_bad_loops_are_refused(loop, message):
    with pytest.raises((ValueError, TypeError), match=message):
        loop()
