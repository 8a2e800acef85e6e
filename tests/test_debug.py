import numpy as np
import pytest

import mirrored
from mirrored import GradientTape, debug, layers, ops
from tests.helpers import compiled, replicas


class Loud(layers.Layer):
    def call(self, x):
        debug.print("rows {} sum {:.1f}", x[:, 0], ops.sum(x))
        return x


@pytest.mark.parametrize("count", [1, 3])
def test_each_step_prints_the_whole_batch_once(backend, count, capsys):
    model = mirrored.Sequential([mirrored.Input((1,)), Loud(), layers.Dense(1)])
    model.compile("sgd", "mse")
    with replicas(backend, count):
        model.fit(np.arange(6.0)[:, None], np.ones(6), 4, shuffle=False, verbose=0)
    assert capsys.readouterr().out == "rows [0. 1. 2. 3.] sum 6.0\nrows [4. 5.] sum 9.0\n"


def noisy_loops(x):
    def step(total, _):
        debug.print("tick")
        ops.cond(ops.max(total) > 2, lambda: debug.print("large: {:.0f}", ops.max(total)), lambda: None)
        return total * 2, None

    debug.print("start {}", 7)
    with GradientTape() as tape:
        y = mirrored.remat(lambda x: ops.scan(step, x, length=3)[0])(x)
    ops.while_loop(lambda i: i < 2, lambda i: debug.print("round {}", i) or i + 1, 0)
    return tape.gradient(y, x)


def test_loops_and_branches_print_what_they_run_in_order(backend, capsys):
    assert compiled(noisy_loops, np.ones(3, "float32"), backend=backend, count=2).tolist() == [8] * 3
    assert capsys.readouterr().out.splitlines() == ["start 7", *["tick"] * 3, "large: 4", "round 0", "round 1"]


def test_on_several_fake_cards(machine, capsys):
    machine(2, computes=True)
    compiled(lambda x: debug.print("{}", x * 2), np.arange(3), backend="gpu", count=2)
    assert capsys.readouterr().out == "[0 2 4]\n"


def test_outside_a_step_it_prints_at_once(capsys):
    debug.print("{0} {0:.2f} {{}}", ops.cast(0.5, "bfloat16"))
    assert capsys.readouterr().out == "0.5 0.50 {}\n"


@pytest.mark.parametrize("template", ["{} {}", "{:.2f}", "{name}", None])
def test_a_bad_format_is_refused_while_tracing(template):
    with pytest.raises((ValueError, TypeError), match=r"debug\.print"):
        compiled(lambda x: debug.print(template, x), np.ones(3))
